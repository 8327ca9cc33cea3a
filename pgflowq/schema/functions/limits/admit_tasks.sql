-- Decides which candidates their limits let start, given their `charges`. The caller holds the limits' locks.
--
-- A lane whose first task is refused by a limit with `per` is `held`, and steps out of line. The rest
-- are admitted in order for as long as there is room. If a limit without `per` refuses the very first
-- of them, `wait` says for how many seconds.
--
-- Where costs differ, cheap tasks would use up the room as it came. So there the first lane to be refused
-- reserves the room. The reservation lapses if the lane does not come back when it should.
create or replace function pgflowq.admit_tasks(
    charges pgflowq.charge[],
    out admitted bigint[], out held pgflowq.held_lane[], out wait double precision
)
language plpgsql as $$
declare
    at constant timestamptz := clock_timestamp();
    reservations pgflowq.limit_keys[];
begin
    with stated as (
        select c.*, s::pgflowq.limit_state as state, min(c.place) over (partition by c.lane) as first_place,
            -- Whoever holds a reservation passes all others, or two could wait for each other.
            not coalesce(bool_or(s.reserved_for = c.lane) over (partition by c.lane), false)
                as heeds_reservations
        from (
                select limit_name, key, array_agg(c) as charges from unnest(charges) c group by 1, 2
            ) account,
            lateral (select * from pgflowq.limit_state(account.limit_name, account.key, at) offset 0) s,
            unnest(account.charges) c
    ),
    judged as materialized (
        select *, bool_or(is_per_key and place = first_place and until is not null)
            over (partition by lane) as is_held
        from (
            select *, pgflowq.waits_until(state, cost, heeds_reservations, at) as until
            from stated
        ) timed
    ),
    in_line as (
        select place, message_id,
            until is null and sum(cost) over account <= 1e-9 + pgflowq.room_in(
                state, first_value(cost) over account, at
            ) as fits
        from judged where not is_held
        window account as (partition by limit_name, key order by place)
    ),
    refused as (
        select *, case when is_held then until else least(until, at + interval '1s') end as back_at
        from judged
        where until is not null and place = first_place and case
            when is_held then is_per_key else place = (select min(place) from judged where not is_held)
        end
    )
    select
        array(
            select message_id from in_line group by place, message_id having bool_and(fits) order by place
        ),
        array(
            select distinct on (lane) (lane, limit_name || ':' || key, back_at)::pgflowq.held_lane
            from refused where is_held order by lane, back_at desc
        ),
        (select extract(epoch from max(back_at) - at) from refused where not is_held),
        array(
            select distinct on (limit_name, key)
                (limit_name, key, null, null, lane, back_at + interval '2s', null)::pgflowq.limit_keys
            from refused
            where may_reserve and (state).paused_until is null and (
                (state).reserved_for is null
                or (state).reserved_for = lane and (state).reserved_until < back_at + interval '1s'
            )
            order by limit_name, key, place
        )
    into admitted, held, wait, reservations;

    if reservations <> '{}' then
        insert into pgflowq.limit_keys as k (limit_name, key, reserved_for, reserved_until, expires_at)
        select limit_name, key, reserved_for, reserved_until, reserved_until from unnest(reservations)
        on conflict (limit_name, key) do update
        set reserved_for = excluded.reserved_for, reserved_until = excluded.reserved_until,
            expires_at = greatest(k.expires_at, excluded.expires_at);
    end if;
end
$$;
