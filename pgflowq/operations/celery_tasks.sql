-- name: messages
select * from pgflowq.list_celery_messages(
    %(stage)s, %(queue)s, %(name)s, %(at)s, %(message_id)s::bigint, %(key)s, %(wanted)s::integer, %(reach)s::integer
);

-- name: message
select pgflowq.describe_celery_message(%(queue)s, %(message_id)s::bigint) as task;

-- name: find_message
select * from pgflowq.find_celery_message(%(id)s, %(reach)s::bigint);

-- name: running
select t.task_id, t.name, t.args, t.kwargs, t.queue, to_timestamp(t.since) as since, w.node as worker, w.key_prefix,
    exists (
        select from pgflowq.celery_revokes where stamp = '' and value = w.key_prefix || t.task_id
    ) as is_revoked
from pgflowq.celery_worker_states w,
    jsonb_to_recordset(w.tasks) t (task_id text, name text, args text, kwargs text, queue text, since float8)
where w.is_live and (%(id)s::text is null or t.task_id = %(id)s)
order by t.since, t.task_id;

-- name: follow_the_index
-- After a burst, the statistics may say that there are few enough results to sort them all.
select set_config('enable_sort', 'off', true) as sort, set_config('enable_bitmapscan', 'off', true) as bitmap;

-- name: results
-- Results that are kept equally long expire in the order in which they were stored, so the index that deletes
-- them also lists them. Those that an earlier release stored for ever have no place in that order.
select * from (
    select *, place = %(reach)s as is_last_seen,
        strpos(key, 'celery-task-meta-') > 0
            and (%(name)s::text is null or strpos(task_name, %(name)s) > 0)
            and case
                when %(only_failed)s then details ->> 'state' = 'FAILURE'
                else succeeded or details ->> 'state' in ('FAILURE', 'REVOKED') or stored_at is null
            end as matches
    from (
        select key, succeeded, expires_at, stored_at, task_name, details - 'traceback' as details,
            row_number() over (order by expires_at desc, key desc rows unbounded preceding) as place
        from pgflowq.celery_results
        where expires_at > now() and expires_at <= coalesce(%(at)s::timestamptz, '9999-01-01')
            and (%(at)s::timestamptz is null or (expires_at, key) < (%(at)s, %(key)s))
        order by expires_at desc, key desc
        limit %(reach)s
    ) seen
) judged
where matches or is_last_seen
limit %(wanted)s;

-- name: result
-- A key begins with its app's global_keyprefix, and the newest results show which of those are in use.
select key, succeeded, stored_at, task_name, details,
    case when octet_length(value) <= %(largest)s then value end as value
from pgflowq.celery_results
where expires_at > now() and key = any (array(
    select prefix || 'celery-task-meta-' || %(id)s
    from (
        select split_part(key, 'celery-task-meta-', 1)
        from (select key from pgflowq.celery_results order by expires_at desc limit 1000) newest
        where strpos(key, 'celery-task-meta-') > 0
        union select ''
        union select split_part(%(key)s::text, 'celery-task-meta-', 1)
    ) prefixes (prefix)
))
order by key = %(key)s::text desc nulls last, expires_at desc
limit 1;
