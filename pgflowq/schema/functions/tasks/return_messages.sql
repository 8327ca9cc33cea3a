-- Lets go of leased messages that started nothing: back into the queue if their task is
-- unfinished, and otherwise to the dead letters.
create or replace function pgflowq.return_messages(queue text, messages pgflowq.task_message[])
returns void
language plpgsql as $$
declare
    batch record;
begin
    for batch in
        select t.run_id is not null as has_task, array_agg(m.message_id) as message_ids,
            array_agg(m.lease_token) as lease_tokens, array_agg(t.lane) as lanes,
            array_agg('it belongs to no unfinished task'::text) as reasons
        from unnest(messages) m left join lateral (
            select run_id, coalesce(lane, pgflowq.lane_of_embedded_task(run_id, step_id)) as lane
            from pgflowq.unfinished_tasks
            where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
                and queue_name = queue and message_id = m.message_id
            offset 0
        ) t on true
        group by 1
    loop
        if batch.has_task then
            perform pgflowq.release_messages(
                queue, batch.message_ids, batch.lease_tokens, null, batch.lanes
            );
        else
            perform pgflowq.move_to_dead_letters(
                queue, batch.message_ids, batch.lease_tokens, batch.reasons
            );
        end if;
    end loop;
end
$$;
