-- Looks at the next runs above `after`, and deletes those in which all had ended by `cutoff`.
-- `reached` is the next call's `after`, or null at the end.
--
-- A run and its subflows go whole or stay whole, so a batch ends early once it is heavy with
-- tasks. The root's row is locked first, as everywhere, but never waited for: whoever holds it
-- is changing the run.
create or replace function pgflowq.prune_runs(
    cutoff timestamptz, after uuid, dry_run boolean default false,
    run_budget integer default 500, task_budget integer default 5000,
    out reached uuid, out deleted integer
)
language plpgsql security definer as $$
declare
    lowest uuid := coalesce(after, '00000000-0000-0000-0000-000000000000');
    -- One that started after the cutoff cannot have ended before it.
    highest uuid := pgflowq.first_run_id_at(cutoff + interval '1ms');
    run record;
    family record;
    doomed uuid[] := '{}';
begin
    for run in
        select run_id, root_run_id is null and finished_at < cutoff as may_go
        from pgflowq.runs
        where run_id > lowest and run_id < highest
        order by run_id
        limit run_budget
    loop
        reached := run.run_id;
        continue when run.may_go is not true;
        if not dry_run then
            perform from pgflowq.runs where run_id = run.run_id for update skip locked;
            continue when not found;
        end if;

        -- A stopped run's failure handler and spared tasks outlive it.
        select array_agg(r.run_id) as run_ids, sum(t.count) as tasks,
            max(greatest(coalesce(r.finished_at, 'infinity'), s.ended_at, t.ended_at)) as ended_at
        into family
        from (
                select run_id, finished_at from pgflowq.runs where run_id = run.run_id
                union all
                select run_id, finished_at from pgflowq.runs where root_run_id = run.run_id
            ) r,
            lateral (
                select max(coalesce(finished_at, 'infinity')) as ended_at
                from pgflowq.step_states where run_id = r.run_id
            ) s,
            lateral (
                select count(*), max(coalesce(finished_at, 'infinity')) as ended_at
                from pgflowq.step_tasks where run_id = r.run_id
            ) t;
        if family.ended_at < cutoff then
            doomed := doomed || family.run_ids;
        end if;
        task_budget := task_budget - family.tasks;
        exit when task_budget <= 0;
    end loop;

    deleted := cardinality(doomed);
    if deleted > 0 and not dry_run then
        delete from pgflowq.runs where run_id = any (doomed);
        delete from pgflowq.step_states where run_id = any (doomed);
        delete from pgflowq.step_tasks where run_id = any (doomed);
        delete from pgflowq.failed_attempts where run_id = any (doomed);
        delete from pgflowq.signals where run_id = any (doomed);
        delete from pgflowq.past_events where run_id = any (doomed);
        delete from pgflowq.stopped_runs_with_tasks where run_id = any (doomed);
    end if;
end
$$;
