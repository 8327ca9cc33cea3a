-- The waits that have ended in the unfinished tasks of these steps, and after which those tasks stored
-- nothing. A retry may take them back, since no later checkpoint rests on how they ended.
create or replace function pgflowq.last_waits(steps pgflowq.step_ref[])
returns setof pgflowq.checkpoints
language plpgsql stable as $$
begin
    return query
    select c.* from (select run_id, array_agg(step_id) as step_ids from unnest(steps) group by run_id) s,
        lateral (
            select * from pgflowq.checkpoints
            where run_id = s.run_id and kind <> 'value' and status in ('completed', 'failed')
                and array_position(s.step_ids, step_id) is not null
            offset 0
        ) c
    where not exists (
            select from pgflowq.run_tasks
            where run_id = c.run_id and step_id = c.step_id and task_index = c.task_index and status = 'completed'
            offset 0
        )
        and not exists (
            select from pgflowq.checkpoints
            where run_id = c.run_id and step_id = c.step_id and task_index = c.task_index
                and event_id > c.event_id and started_at > c.finished_at
            offset 0
        );
end
$$;
