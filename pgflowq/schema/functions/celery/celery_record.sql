-- Stores the results of many tasks, and sends the tasks that follow them. Each object in `results` and `sends`
-- has the arguments of celery_store_result or celery_send. A sender's batches have rising numbers, so one
-- that is repeated changes nothing.
create or replace function pgflowq.celery_record(sender_id uuid, batch_number integer, results json, sends json)
returns void
language plpgsql security definer as $$
declare
    batch record;
begin
    -- A result can be stored twice, so only sends need a receipt.
    if json_array_length(sends) > 0 and not pgflowq.celery_is_new_send(sender_id, '', batch_number) then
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
    for batch in
        select queue, ttl, transient_id, array_agg(body) as bodies, array_agg(lane) as lanes,
            array_agg(due_at) as due_at
        from json_to_recordset(sends)
            s (queue text, body jsonb, lane text, due_at timestamptz, ttl float8, transient_id bigint)
        group by 1, 2, 3
    loop
        if num_nonnulls(batch.ttl, batch.transient_id) = 0 then
            perform pgflowq.send_messages(batch.queue, batch.bodies, batch.lanes, batch.due_at);
        else
            perform pgflowq.celery_send(
                batch.queue, body, lane, due_at, batch.ttl * interval '1s', batch.transient_id
            )
            from unnest(batch.bodies, batch.lanes, batch.due_at) s (body, lane, due_at);
        end if;
    end loop;
end
$$;
