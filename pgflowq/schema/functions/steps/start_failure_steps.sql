-- Starts the failure handlers of stopped runs, once no spared handler is left running. A run that was
-- stopped while it was pending keeps its place in its lane, and begin_flows calls this when its turn comes.
create or replace function pgflowq.start_failure_steps(run_ids uuid[])
returns void
language plpgsql as $$
declare
    ready pgflowq.step_ref[];
begin
    with created as (
        insert into pgflowq.run_steps (run_id, step_id, remaining_deps)
        select r.run_id, d.step_id, 0
        from pgflowq.runs r, lateral (
            select * from pgflowq.steps where version_id = r.version_id and kind = 'failure' offset 0
        ) d
        where r.run_id = any (run_ids) and not exists (
            select from pgflowq.run_tasks
            where run_id = r.run_id and status = 'started' and d.step_id <> step_id
            offset 0
        ) and not exists (
            select from pgflowq.keyed_runs where run_id = r.run_id and place > 0 and lane is not null offset 0
        )
        on conflict do nothing
        returning run_id, step_id
    )
    select array_agg((run_id, step_id)::pgflowq.step_ref) into ready from created;

    if ready is not null then
        perform pgflowq.advance_runs(ready => ready);
    end if;
    insert into pgflowq.stopped_runs_with_tasks
    select run_id, root_run_id from pgflowq.runs r
    where run_id = any (run_ids)
        and exists (select from pgflowq.run_tasks where run_id = r.run_id and finished_at is null offset 0)
    on conflict do nothing;
end
$$;
