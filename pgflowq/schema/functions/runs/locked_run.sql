-- Locks one run and returns it as it then stands.
create or replace function pgflowq.locked_run(wanted uuid)
returns pgflowq.runs
language plpgsql as $$
declare
    run pgflowq.runs;
begin
    perform pgflowq.lock_runs(array[wanted]);
    select * into run from pgflowq.runs where run_id = wanted;
    if not found then
        raise exception 'No run has the id %.', wanted using errcode = 'PQ003';
    end if;
    return run;
end
$$;
