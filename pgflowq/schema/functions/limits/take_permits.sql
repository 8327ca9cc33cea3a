-- Charges tasks that have just been claimed to their limits, whose locks the caller holds. `tokens` has
-- the token of each claim, by the id of its message.
create or replace function pgflowq.take_permits(charges pgflowq.charge[], tokens jsonb, lease interval)
returns void
language plpgsql as $$
declare
    at constant timestamptz := clock_timestamp();
    rule pgflowq.limits;
begin
    for rule in
        select * from pgflowq.limits
        where limit_name = any (array(select distinct limit_name from unnest(charges)))
    loop
        if rule.concurrency is not null then
            insert into pgflowq.limit_permits (token, limit_name, expires_at, key, cost)
            select (tokens -> message_id::text)::bigint, limit_name, at + lease, key, cost
            from unnest(charges) where limit_name = rule.limit_name;
        end if;

        if rule.rate_count is not null then
            -- The row is needed until the bucket is full again, for a task of any cost.
            insert into pgflowq.limit_keys as k (limit_name, key, next_start_at, expires_at)
            select rule.limit_name, c.key, spent.next_start_at, spent.next_start_at
                + coalesce(rule.burst, rule.rate_count) * rule.spacing_seconds * interval '1s'
            from (
                    select key, sum(cost) as cost, (array_agg(cost order by place))[1] as first_cost
                    from unnest(charges) where limit_name = rule.limit_name group by key
                ) c,
                lateral (select * from pgflowq.limit_state(rule.limit_name, c.key, at) offset 0) s,
                lateral (
                    select greatest(
                        s.next_start_at,
                        at - (pgflowq.bucket_size(s, c.first_cost) - 1) * s.spacing_seconds * interval '1s'
                    ) + c.cost * s.spacing_seconds * interval '1s'
                ) spent (next_start_at)
            on conflict (limit_name, key) do update
            set next_start_at = excluded.next_start_at,
                expires_at = greatest(k.expires_at, excluded.expires_at);
        end if;
    end loop;

    update pgflowq.limit_keys k set reserved_for = null, reserved_until = null
    from unnest(charges) c
    where c.may_reserve and k.limit_name = any (array[c.limit_name]) and k.key = c.key
        and k.reserved_for = c.lane;
end
$$;
