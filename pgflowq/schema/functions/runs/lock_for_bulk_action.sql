-- Locks those of the outermost runs in `run_ids` that have one of `statuses`. The `busy` ones are those
-- whose lock another transaction holds.
--
-- It waits only for a run that is given alone. Otherwise the holder of one run, which may be a
-- caller's open transaction, would hold up the workers of all that were locked before it.
create or replace function pgflowq.lock_for_bulk_action(
    run_ids uuid[], statuses text[], out locked uuid[], out busy uuid[]
)
language plpgsql as $$
declare
    wanted constant uuid[] := array(
        select run_id from pgflowq.runs
        where run_id = any (run_ids) and status = any (statuses) and root_run_id is null
    );
begin
    if cardinality(run_ids) = 1 then
        perform pgflowq.lock_runs(wanted);
    end if;
    busy := pgflowq.busy_runs(wanted);
    -- A status may have changed before we had the lock.
    locked := array(
        select run_id from pgflowq.runs where run_id = any (wanted) and status = any (statuses)
        except select unnest(busy)
    );
end
$$;
