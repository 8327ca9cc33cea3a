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
        set (concurrency, rate_count, rate_seconds, per, burst)
            = (given.concurrency, given.rate_count, given.rate_seconds, given.per, given.burst)
        where limit_name = given.limit_name and (concurrency, rate_count, rate_seconds, per, burst)
            is distinct from (given.concurrency, given.rate_count, given.rate_seconds, given.per, given.burst);
        if found then
            update pgflowq.limit_keys set next_start_at = case when given.rate_count is not null then now() end
            where limit_name = given.limit_name and next_start_at > now();
            perform pgflowq.reconsider_limit(given.limit_name);
        end if;
    end loop;
end
$$;
