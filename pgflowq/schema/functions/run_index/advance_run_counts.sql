-- Counts a batch of the minutes that the run index has passed, or that are marked as stale. Returns
-- whether more are left.
--
-- A mark is deleted before its minute is counted. So a change is either seen by that count, or its
-- mark is still there for the next one.
create or replace function pgflowq.advance_run_counts(indexed_below uuid)
returns boolean
language plpgsql as $$
declare
    -- The dashboard looks back seven days.
    earliest constant timestamptz := date_bin('30 minutes', now() - interval '8 days', timestamptz 'epoch');
    goal constant timestamptz := pgflowq.minute_of_run(indexed_below);
    -- In runs. Even an empty minute costs as much as a few hundred.
    budget bigint := 200000;
    reached timestamptz;
    next_minute timestamptz;
begin
    select greatest(counted_until, earliest) into reached from pgflowq.run_counts_progress
    where greatest(counted_until, earliest) < goal or exists (select from pgflowq.stale_run_counts)
    for update skip locked;
    if not found then
        return false;
    end if;
    delete from pgflowq.run_counts where minutes in (1, 30) and starts_at < earliest;
    delete from pgflowq.stale_run_counts where minute < earliest;
    delete from pgflowq.stale_run_counts where minute >= reached;

    while budget > 0 and reached < goal loop
        next_minute := least(goal, pgflowq.minute_of_run((
            select run_id from pgflowq.runs where run_id >= pgflowq.first_run_id_at(reached)
            order by run_id limit 1
        )));
        if next_minute < goal then
            budget := budget - 500 - pgflowq.count_minute(next_minute);
        end if;
        reached := least(goal, next_minute + interval '1 minute');
    end loop;
    update pgflowq.run_counts_progress set counted_until = reached where counted_until < reached;

    while budget > 0 loop
        next_minute := (select min(minute) from pgflowq.stale_run_counts where minute < reached);
        exit when next_minute is null;
        delete from pgflowq.stale_run_counts where minute = next_minute;
        budget := budget - 500 - pgflowq.count_minute(next_minute);
    end loop;
    return budget <= 0;
end
$$;
