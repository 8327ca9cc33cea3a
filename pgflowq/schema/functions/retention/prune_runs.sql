-- Examines the next batch of runs with ids above `after`, and deletes those that had ended by
-- `cutoff`. `reached` is the next call's `after`, or null at the end. With `honors_own_retention`,
-- it leaves the runs whose own retention has yet to run out, however they ended.
create or replace function pgflowq.prune_runs(
    cutoff timestamptz, after uuid, dry_run boolean default false,
    run_budget integer default 2000, task_budget integer default 5000,
    honors_own_retention boolean default false,
    out reached uuid, out deleted integer
)
language plpgsql security definer as $$
declare
    lowest uuid := coalesce(after, '00000000-0000-0000-0000-000000000000');
    -- A run that started after the cutoff cannot have ended before it.
    highest uuid := pgflowq.first_run_id_at(cutoff + interval '1ms');
    old_runs uuid[];
    examined integer;
begin
    select (array_agg(run_id order by run_id desc))[1],
        array_agg(run_id order by run_id) filter (where is_old)
    into reached, old_runs
    from (
        select run_id, root_run_id is null and finished_at < cutoff
            and (honors_own_retention and finished_at + retention > now()) is not true
            as is_old
        from pgflowq.runs
        where run_id > lowest and run_id < highest
        order by run_id
        limit run_budget
    ) batch;

    deleted := 0;
    if old_runs is not null then
        select d.examined, d.deleted into examined, deleted
        from pgflowq.delete_runs(old_runs, cutoff, dry_run, task_budget) d;
        if examined < cardinality(old_runs) then
            reached := old_runs[examined];
        end if;
    end if;
end
$$;
