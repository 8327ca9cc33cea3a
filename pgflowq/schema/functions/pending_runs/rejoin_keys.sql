-- Gives a run that is being retried its keys again. Returns whether it is now pending, at the back of
-- its lane. It is not debounced a second time.
create or replace function pgflowq.rejoin_keys(run pgflowq.runs)
returns boolean
language plpgsql as $$
declare
    step pgflowq.steps;
    entry pgflowq.keyed_runs;
    holder uuid;
begin
    select * into step from pgflowq.steps where version_id = run.version_id limit 1;
    if (step.run_keys ?| '{ordered_by, unique_by}') is not true then
        return false;
    end if;
    step.run_keys := step.run_keys - '{debounce, debounce_max}'::text[];
    entry := pgflowq.entry_for(run.run_id, run.key_fields, null, step);
    holder := (pgflowq.enter_runs(array[entry]))[1];
    if holder <> run.run_id then
        raise exception 'Run % has the same unique_by key as run %, and has not finished.', holder, run.run_id
            using errcode = 'PQ004', hint = 'Retry when it has, or cancel it.';
    end if;
    return entry.lane is not null;
end
$$;
