-- Locks all the limits of a step for a claim, without waiting. Returns in how many seconds to try again,
-- or null if the claim can go on. Also returns the most tasks that the limits without `per` may let start.
create or replace function pgflowq.lock_limits(step integer, out wait double precision, out room integer)
language plpgsql as $$
declare
    at constant timestamptz := clock_timestamp();
    charged pgflowq.step_limits;
    paused_until timestamptz;
begin
    -- In order of name, so that of two claims that want the same limits, one gets them all.
    for charged in select * from pgflowq.step_limits where step_id = step order by limit_name loop
        select l.paused_until into paused_until from pgflowq.limits l
        where limit_name = charged.limit_name for no key update skip locked;
        if not found then
            wait := 0.01;
            return;
        elsif paused_until > at then
            wait := extract(epoch from paused_until - at);
            return;
        elsif not charged.is_per_key and charged.cost > 0 then
            select least(room, 1e6, greatest(floor(pgflowq.room_in(s, charged.cost, at) / charged.cost), 0))
            into room from pgflowq.limit_state(charged.limit_name, '', at) s;
        end if;
    end loop;
end
$$;
