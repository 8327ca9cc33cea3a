-- Sets limits to what a starting worker's code says.
create or replace function pgflowq.update_limits(limits jsonb)
returns void
language plpgsql security definer as $$
declare
    given pgflowq.limits;
begin
    for given in
        select * from jsonb_populate_recordset(null::pgflowq.limits, limits) order by limit_name
    loop
        update pgflowq.limits
        set concurrency = given.concurrency, rate_count = given.rate_count,
            rate_seconds = given.rate_seconds, next_start_at = least(next_start_at, now())
        where limit_name = given.limit_name and (concurrency, rate_count, rate_seconds)
            is distinct from (given.concurrency, given.rate_count, given.rate_seconds);
    end loop;
end
$$;
