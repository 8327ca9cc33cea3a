-- Rewrites the counts of one minute and of its half hour, and returns how many runs the minute has.
-- The caller holds the lock on `run_counts_progress`.
create or replace function pgflowq.count_minute(minute timestamptz)
returns bigint
language plpgsql as $$
declare
    half_hour constant timestamptz := date_bin('30 minutes', minute, timestamptz 'epoch');
begin
    delete from pgflowq.run_counts where minutes = 1 and starts_at = minute;
    insert into pgflowq.run_counts
    select 1, minute, flow_name, count(*)
    from (
        select flow_name from pgflowq.runs
        where run_id >= pgflowq.first_run_id_at(minute)
            and run_id < pgflowq.first_run_id_at(minute + interval '1 minute')
        order by run_id -- Without it, the planner could group by reading the whole index of flows.
    ) started
    group by flow_name;

    delete from pgflowq.run_counts where minutes = 30 and starts_at = half_hour;
    insert into pgflowq.run_counts
    select 30, half_hour, flow_name, sum(runs) from pgflowq.run_counts
    where minutes = 1 and starts_at >= half_hour and starts_at < half_hour + interval '30 minutes'
    group by flow_name;

    return (select coalesce(sum(runs), 0) from pgflowq.run_counts where minutes = 1 and starts_at = minute);
end
$$;
