-- Starts the failure handlers of stopped runs, once no spared handler is left running.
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
        )
        on conflict do nothing
        returning run_id, step_id
    )
    select array_agg((run_id, step_id)::pgflowq.step_ref) into ready from created;

    if ready is not null then
        perform pgflowq.advance_runs(ready => ready);
    end if;
end
$$;
