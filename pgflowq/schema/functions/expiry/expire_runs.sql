-- Cancels a batch of the runs that have not begun in time, and returns how many. It waits for no run.
--
-- A claim calls it before it leases anything, so that expired tasks do not stand in the way of others.
create or replace function pgflowq.expire_runs()
returns integer
language plpgsql security definer as $$
declare
    stops pgflowq.run_stop[];
begin
    if not exists (select from pgflowq.expiring_runs where expires_at <= now()) then
        return 0;
    end if;
    with expired as (
        delete from pgflowq.expiring_runs where run_id = any (array(
            select run_id from pgflowq.expiring_runs e
            where expires_at <= now()
                and exists (select from pgflowq.runs where run_id = e.run_id for no key update skip locked)
            order by expires_at limit 500
            for update skip locked
        ))
        returning *
    )
    select array_agg((run_id, 'cancelled', null, format(
        'it expired at %s UTC, before any worker had begun it',
        to_char(expires_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS')
    ), null)::pgflowq.run_stop)
    into stops from expired;
    perform pgflowq.stop_runs(stops);
    return coalesce(cardinality(stops), 0);
end
$$;
