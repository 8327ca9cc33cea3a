-- name: messages
select * from pgflowq.list_celery_messages(
    %(stage)s, %(queue)s, %(name)s, %(at)s, %(message_id)s::bigint, %(key)s, %(wanted)s::integer, %(reach)s::integer
);

-- name: message
select pgflowq.describe_celery_message(%(queue)s, %(message_id)s::bigint) as task;

-- name: find_message
select * from pgflowq.find_celery_message(%(id)s, %(reach)s::bigint);

-- name: running
select t.task_id, t.name, t.args, t.kwargs, t.queue, to_timestamp(t.since) as since, t.can_terminate,
    w.node as worker, w.key_prefix, w.heartbeat_at as seen_at,
    exists (
        select from pgflowq.celery_revokes where stamp = '' and value = w.key_prefix || t.task_id
    ) as is_revoked
from pgflowq.celery_worker_states w,
    jsonb_to_recordset(w.tasks) t (
        task_id text, name text, args text, kwargs text, queue text, since float8, can_terminate boolean
    )
where w.is_live and (%(id_start)s::text is null or starts_with(t.task_id, %(id_start)s))
order by t.since, t.task_id;

-- name: last_worker
-- The worker whose last heartbeat has a task, or else the one that went by the name `node` at the time `at`.
-- A task with acks_late outlives its worker, so that worker's last heartbeat says nothing of its fate.
select w.node, w.is_live, w.heartbeat_at, w.running_tasks = jsonb_array_length(w.tasks) as lists_all, t.*
from pgflowq.celery_worker_states w
left join lateral (
    select task_id, name, args, kwargs, queue, to_timestamp(since) as since
    from jsonb_to_recordset(w.tasks) t (
        task_id text, name text, args text, kwargs text, queue text, since float8, acks_late boolean
    )
    where task_id = %(id)s and not acks_late
) t on true
where t.task_id is not null or w.node = %(node)s and w.started_at <= %(at)s
order by t.task_id is null, w.is_live desc, w.started_at desc
limit 1;

-- name: follow_the_index
-- After a burst, the statistics may say that there are few enough results to sort them all.
select set_config('enable_sort', 'off', true) as sort, set_config('enable_bitmapscan', 'off', true) as bitmap;

-- name: results
-- The inner condition is that of the index celery_results_by_end.
select * from (
    select *, place = %(reach)s as is_last_seen,
        expires_at > now() and strpos(key, 'celery-task-meta-') > 0
            and (%(name)s::text is null or strpos(task_name, %(name)s) > 0)
            and (not %(only_failed)s or details ->> 'state' = 'FAILURE') as matches
    from (
        select key, succeeded, expires_at, stored_at, task_name, details - 'traceback' as details,
            row_number() over (order by stored_at desc, key desc rows unbounded preceding) as place
        from pgflowq.celery_results
        where (succeeded or details ->> 'state' in ('FAILURE', 'REVOKED'))
            and stored_at <= coalesce(%(at)s::timestamptz, 'infinity')
            and (%(at)s::timestamptz is null or (stored_at, key) < (%(at)s, %(key)s))
        order by stored_at desc, key desc
        limit %(reach)s
    ) seen
) judged
where matches or is_last_seen
limit %(wanted)s;

-- name: result_prefixes
-- A key begins with its app's global_keyprefix, and the newest results show which of those are in use.
select distinct split_part(key, 'celery-task-meta-', 1) as prefix
from (select key from pgflowq.celery_results order by expires_at desc limit 1000) newest
where strpos(key, 'celery-task-meta-') > 0;

-- name: result
select key, succeeded, stored_at, task_name, details,
    case when octet_length(value) <= %(largest)s then value end as value
from pgflowq.celery_results
where (expires_at > now()) is true and key = any (%(keys)s)
order by array_position(%(keys)s, key)
limit 1;

-- name: longer_result_keys
-- The index has the database's collation, under which LIKE cannot use it. But keys that begin alike sort together.
select r.key
from unnest(%(keys)s::text[]) key_start,
    lateral (select key, expires_at from pgflowq.celery_results where key >= key_start order by key limit 100) r
where starts_with(r.key, key_start) and r.expires_at > now();

-- name: dead_letters
select * from (
    select dead_letter_id, queue_name, reason, created_at, place = %(reach)s as is_last_seen,
        left(head ->> 'id', 1024) as task_id, left(head ->> 'task', 1024) as name,
        left(head ->> 'argsrepr', 1024) as args, left(head ->> 'kwargsrepr', 1024) as kwargs,
        head -> 'task' is not null and (%(name)s::text is null or strpos(head ->> 'task', %(name)s) > 0) as matches
    from (
        select dead_letter_id, queue_name, reason, created_at, body -> 'headers' as head,
            row_number() over (order by dead_letter_id desc rows unbounded preceding) as place
        from pgflowq.dead_letters
        where (%(queue)s::text is null or queue_name = %(queue)s)
            and (%(message_id)s::bigint is null or dead_letter_id < %(message_id)s)
        order by dead_letter_id desc
        limit %(reach)s
    ) seen
) judged
where matches or is_last_seen
limit %(wanted)s;

-- name: dead_letters_by_id
-- Those whose task's id begins with `id_start`, the shortest first. `indexed` is as in dead_letters_by_task_id.
select dead_letter_id, queue_name, reason, created_at, left(id, 1024) as task_id,
    left(body #>> '{headers,task}', 1024) as name,
    left(body #>> '{headers,argsrepr}', 1024) as args, left(body #>> '{headers,kwargsrepr}', 1024) as kwargs
from pgflowq.dead_letters,
    lateral (select coalesce(body #>> '{headers,id}', body #>> '{properties,correlation_id}')) whole (id),
    lateral (select left(id, 200) collate "C") cut (indexed)
where indexed between left(%(id_start)s, 200) and left(%(id_start)s, 200) || repeat('~', 200)
    and starts_with(id, %(id_start)s)
order by indexed, dead_letter_id desc
limit 20;
