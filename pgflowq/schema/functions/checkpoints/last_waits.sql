-- The waits that have ended in the unfinished tasks of these steps, and after which those tasks stored
-- nothing. A retry may take them back, since no later checkpoint rests on how they ended.
create or replace function pgflowq.last_waits(steps pgflowq.step_ref[])
returns setof pgflowq.checkpoints
language plpgsql stable as $$
begin
    return query
    select whole.* from (select distinct run_id, step_id from unnest(steps)) s,
        lateral (
            select task_index, name, kind, status, finished_at,
                max(started_at) over (
                    partition by task_index order by event_id desc
                    rows between unbounded preceding and 1 preceding
                ) as went_on_at
            from pgflowq.checkpoints where run_id = s.run_id and step_id = s.step_id
        ) c,
        lateral (
            select * from pgflowq.checkpoints
            where run_id = s.run_id and step_id = s.step_id and task_index = c.task_index and name = c.name
            offset 0
        ) whole
    where c.kind <> 'value' and c.status in ('completed', 'failed')
        and (c.went_on_at > c.finished_at) is not true
        and not exists (
            select from pgflowq.run_tasks
            where run_id = s.run_id and step_id = s.step_id and task_index = c.task_index and status = 'completed'
            offset 0
        );
end
$$;
