-- Makes waiting tasks due at the given times, or else now. The caller holds their runs' locks.
-- A task that is running is left alone: if it stops to wait, its report finds what has ended.
create or replace function pgflowq.wake_tasks(tasks pgflowq.task_ref[], due_at timestamptz[] default null)
returns void
language plpgsql as $$
declare
    batch record;
begin
    for batch in
        with woken as (
            update pgflowq.run_tasks t set queued_at = coalesce(w.due_at, now())
            from (select unnest(tasks), unnest(due_at)) as w (task, due_at)
            where t.run_id = any (array[(w.task).run_id]) and t.step_id = (w.task).step_id
                and t.task_index = (w.task).task_index
                and t.status = 'queued' and t.queued_at > coalesce(w.due_at, now())
            returning t.*
        )
        select queue_name, array_agg(message_id) as message_ids, array_agg(queued_at) as due_at,
            array_agg(lane) as lanes
        from woken group by queue_name
    loop
        perform pgflowq.release_messages(batch.queue_name, batch.message_ids, null, batch.due_at, batch.lanes);
    end loop;
end
$$;
