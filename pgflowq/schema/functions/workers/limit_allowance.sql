-- How many tasks a limit lets start now and, if none, in how many seconds to ask again. The
-- limit stays locked until the claim commits. One that is locked already allows nothing.
--
-- A rate spaces starts evenly. A little slack lets them go in batches, and the spacing is
-- stretched by as much, so that no period ever holds more starts than the rate says.
create or replace function pgflowq.limit_allowance(
    name text, out allowed integer, out wait double precision
)
language plpgsql as $$
declare
    counted_at constant timestamptz := clock_timestamp();
    rule pgflowq.limits;
    late double precision;
begin
    select * into rule from pgflowq.limits where limit_name = name for no key update skip locked;
    if not found then
        allowed := 0;
        wait := 0.02;
        return;
    end if;

    if rule.concurrency is not null then
        -- Lapsed permits are left to prune_leftovers. Looking for them here would step over every
        -- permit that was freed since the last vacuum.
        allowed := rule.concurrency - count(*) from pgflowq.limit_permits
        where limit_name = name and expires_at > counted_at;
        -- A freed permit is announced. This is for one that lapses.
        wait := 1;
    end if;

    if rule.rate_count is not null and coalesce(allowed, 1) > 0 then
        late := least(extract(epoch from now() - rule.next_start_at), rule.slack_seconds);
        allowed := least(allowed, greatest(floor(late / rule.spacing_seconds) + 1, 0));
        wait := -late;
    end if;
end
$$;
