-- The first `most` things that the handlers of a step have stopped to wait for, in the order of their tasks.
-- A task that is due again or running waits for nothing, whatever its checkpoints still say.
create or replace function pgflowq.open_waits(run uuid, step integer, most integer)
returns table (
    task_index integer, name text, kind text, started_at timestamptz, due_at timestamptz,
    remaining_runs integer, total_runs integer
)
language plpgsql security definer as $$
#variable_conflict use_column
begin
    -- This spares reading the tasks of a wide map whose handler never waits.
    if not exists (select from pgflowq.checkpoints where run_id = run and kind <> 'value') then
        return;
    end if;
    return query
    select c.task_index, c.name::text collate "default", c.kind, c.started_at, c.due_at, c.remaining_runs,
        cardinality(c.child_run_ids)
    from (
            select task_index from pgflowq.run_tasks
            where run_id = run and step_id = step and status = 'queued' and queued_at > clock_timestamp()
            order by task_index offset 0
        ) t,
        lateral (
            select * from pgflowq.checkpoints
            where run_id = run and step_id = step and task_index = t.task_index and status = 'started'
            -- A signal comes first, since somebody may have to send it.
            order by kind <> 'signal', kind = 'timeout', event_id limit most
        ) c
    limit most;
end
$$;
