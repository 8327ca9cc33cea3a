-- Stores the results of many tasks, and sends the tasks that follow them. Each object in `results` and `sends`
-- has the arguments of celery_store_result or celery_send. A sender's batches have rising numbers, so one
-- that is repeated changes nothing.
create or replace function pgflowq.celery_record(sender_id uuid, batch_number integer, results json, sends json)
returns void
language plpgsql security definer as $$
begin
    if not pgflowq.celery_is_new_send(sender_id, '', batch_number) then
        return;
    end if;
    -- In order of key, so that two batches cannot deadlock.
    perform pgflowq.celery_store_result(
        key, decode(value, 'base64'), true, life * interval '1s', channel, task_id, queue_name, message_id,
        lease_token, task_name, details::jsonb
    )
    from (
        select * from json_to_recordset(results) r (
            key text, value text, life float8, channel text, task_id text, queue_name text, message_id bigint,
            lease_token integer, task_name text, details text
        )
        order by key collate "C"
    ) in_order;
    perform pgflowq.celery_send(queue, body, lane, due_at, ttl * interval '1s', transient_id)
    from json_to_recordset(sends)
        s (queue text, body jsonb, lane text, due_at timestamptz, ttl float8, transient_id bigint);
end
$$;
