-- Examines the next batch of runs with ids above `after`, and deletes those whose steps, tasks and
-- subflows had all ended by `cutoff`. `reached` is the next call's `after`, or null at the end.
--
-- A run and its subflows are deleted together or not at all, so a batch ends early once it has used
-- up `task_budget`. The root run's row is locked first, as in every function. A locked run is
-- skipped, because whoever holds the lock is changing it.
create or replace function pgflowq.prune_runs(
    cutoff timestamptz, after uuid, dry_run boolean default false,
    run_budget integer default 500, task_budget integer default 5000,
    out reached uuid, out deleted integer
)
language plpgsql security definer as $$
declare
    lowest uuid := coalesce(after, '00000000-0000-0000-0000-000000000000');
    -- A run that started after the cutoff cannot have ended before it.
    highest uuid := pgflowq.first_run_id_at(cutoff + interval '1ms');
    run record;
    run_tree record;
    expired_runs uuid[] := '{}';
begin
    for run in
        select run_id, root_run_id is null and finished_at < cutoff as is_old_root
        from pgflowq.runs
        where run_id > lowest and run_id < highest
        order by run_id
        limit run_budget
    loop
        reached := run.run_id;
        continue when run.is_old_root is not true;
        if not dry_run then
            perform from pgflowq.runs where run_id = run.run_id for update skip locked;
            continue when not found;
        end if;

        -- A stopped run's failure handler and uninterruptible tasks may end later than the run.
        select array_agg(r.run_id) as run_ids, sum(t.count) as tasks,
            max(greatest(coalesce(r.finished_at, 'infinity'), s.ended_at, t.ended_at)) as ended_at
        into run_tree
        from (
                select run_id, finished_at from pgflowq.runs where run_id = run.run_id
                union all
                select run_id, finished_at from pgflowq.runs where root_run_id = run.run_id
            ) r,
            lateral (
                select max(coalesce(finished_at, 'infinity')) as ended_at
                from pgflowq.run_steps where run_id = r.run_id
            ) s,
            lateral (
                select count(*), max(coalesce(finished_at, 'infinity')) as ended_at
                from pgflowq.run_tasks where run_id = r.run_id
            ) t;
        if run_tree.ended_at < cutoff then
            expired_runs := expired_runs || run_tree.run_ids;
        end if;
        task_budget := task_budget - run_tree.tasks;
        exit when task_budget <= 0;
    end loop;

    deleted := cardinality(expired_runs);
    if deleted > 0 and not dry_run then
        delete from pgflowq.runs where run_id = any (expired_runs);
        delete from pgflowq.run_index where run_id = any (expired_runs);
        delete from pgflowq.run_steps where run_id = any (expired_runs);
        delete from pgflowq.run_tasks where run_id = any (expired_runs);
        delete from pgflowq.item_packs where run_id = any (expired_runs);
        delete from pgflowq.failed_attempts where run_id = any (expired_runs);
        delete from pgflowq.signals where run_id = any (expired_runs);
        delete from pgflowq.past_events where run_id = any (expired_runs);
        delete from pgflowq.stopped_runs_with_tasks where run_id = any (expired_runs);
    end if;
end
$$;
