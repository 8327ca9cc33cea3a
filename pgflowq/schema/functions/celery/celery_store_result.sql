-- Stores a task's state or a group, and announces it. Success is final, and a delivery that has
-- been followed by another changes nothing. The last two parameters are a ResultSummary.
create or replace function pgflowq.celery_store_result(
    result_key text, encoded bytea, is_success boolean, life interval, channel text,
    task_id text, queue text, message bigint, token integer, name text default null, summary jsonb default null
)
returns void
language plpgsql security definer as $$
begin
    if queue is not null and pgflowq.celery_is_superseded(task_id, queue, message, token) then
        return;
    end if;
    insert into pgflowq.celery_results as r
        (key, value, succeeded, queue_name, message_id, lease_token, expires_at, stored_at, task_name, details)
    values (
        result_key, encoded, is_success, queue, message, token,
        -- A result that is kept for ever gets a time too, so that the index on it lists the newest first.
        now() + coalesce(life, '1000 years'), now(), name, summary
    )
    on conflict (key) do update
    set value = encoded, succeeded = is_success, expires_at = excluded.expires_at,
        queue_name = queue, message_id = message, lease_token = token,
        stored_at = now(), task_name = coalesce(name, r.task_name), details = summary
    where r.expires_at <= now() or not r.succeeded
        and (r.queue_name = queue and r.message_id = message and r.lease_token > token) is not true
        -- Celery sends a retry before it stores RETRY, by when the retry may have failed for good.
        and (summary ->> 'state' = 'RETRY' and r.details -> 'retries' > summary -> 'retries') is not true;
    if found then
        perform pgflowq.notify_at_commit(channel);
    end if;
end
$$;
