-- Whether the run that has answered a tick is that tick's own.
create or replace function pgflowq.is_run_of_tick(run uuid, workflow text, tick timestamptz)
returns boolean
language plpgsql stable as $$
begin
    return not exists (
        select from pgflowq.runs
        where run_id = run and (workflow_name, scheduled_for) is distinct from (workflow, tick)
    );
end
$$;
