-- Frees the permits of handlers that have stopped, and wakes whatever may be waiting for one.
-- It may wait for a claim to end, so the caller must wait for no other lock afterwards.
create or replace function pgflowq.free_permits(tokens bigint[])
returns void
language plpgsql as $$
declare
    names text[];
    holders text[];
    most_of_one_key integer;
begin
    with freed as (
        delete from pgflowq.limit_permits where token = any (tokens) returning limit_name, key, cost
    )
    select array_agg(distinct limit_name), array_agg(limit_name || ':' || key), least(max(cost), 1000)
    into names, holders, most_of_one_key
    from (select limit_name, key, sum(cost) as cost from freed group by 1, 2) f;

    -- A claim that is under way still counts these permits, and may be holding a lane back for them.
    perform from pgflowq.limits l
    where limit_name = any (names)
        and exists (select from pgflowq.step_limits where limit_name = l.limit_name and is_per_key offset 0)
    order by limit_name
    for no key update;
    if found then
        -- Some may turn out to be empty, or to wait for something else.
        perform pgflowq.wake_held_lanes(holders, most_of_one_key + 10);
    end if;
    perform pgflowq.wake_limited_queues(names);
end
$$;
