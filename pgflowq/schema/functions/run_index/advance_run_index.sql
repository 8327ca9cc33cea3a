-- Brings pgflowq.run_index nearer to ten seconds ago, by a batch, and the counts of runs after it.
-- Returns whether more is left.
--
-- A run can appear late, with an id that the index has passed, in two ways. Its transaction may have
-- been open all along, so the index waits for those that were open when its goal was set. Or its id
-- was already old when it was inserted, in which case insert_runs has indexed it.
create or replace function pgflowq.advance_run_index()
returns boolean
language plpgsql security definer as $$
declare
    most_read constant integer := 200000;
    most_indexed constant integer := 5000;
    next_goal constant uuid := pgflowq.first_run_id_at(clock_timestamp() - interval '10s');
    running constant pg_snapshot := pg_current_snapshot();
    progress pgflowq.run_index_progress := (select p from pgflowq.run_index_progress p);
    reached uuid;
    incomplete uuid[];
    locked uuid[];
    has_more_to_count constant boolean := pgflowq.advance_run_counts(progress.indexed_below);
begin
    -- An idle database is not written to. Young runs count too: with a short retention there may
    -- be no others, and readers would have to step over all that were deleted since the last move.
    if not exists (select from pgflowq.runs where run_id >= progress.indexed_below) then
        return has_more_to_count;
    end if;
    select * into progress from pgflowq.run_index_progress for update skip locked;
    -- An id above the snapshot's highest is from another server, before a restore.
    if not found
        or progress.goal_xid >= pg_snapshot_xmin(running)
            and progress.goal_xid < pg_snapshot_xmax(pg_current_snapshot())
    then
        return has_more_to_count;
    end if;

    reached := least(coalesce(progress.goal, progress.indexed_below), (
        select run_id from pgflowq.runs where run_id >= progress.indexed_below
        order by run_id offset most_read limit 1
    ));
    incomplete := array(
        select run_id from pgflowq.runs
        where run_id >= progress.indexed_below and run_id < reached and status <> 'completed'
        order by run_id limit most_indexed
    );
    locked := pgflowq.try_lock_runs(incomplete);
    perform pgflowq.index_runs(locked);
    reached := least(reached, incomplete[most_indexed], (
        select unnest(incomplete) except select unnest(locked) order by 1 limit 1
    ));

    if reached < progress.goal then
        update pgflowq.run_index_progress set indexed_below = reached;
        return has_more_to_count or cardinality(locked) = cardinality(incomplete);
    end if;
    update pgflowq.run_index_progress
    set indexed_below = reached, goal = greatest(next_goal, reached), goal_xid = pg_current_xact_id();
    return has_more_to_count or progress.goal is null;
end
$$;
