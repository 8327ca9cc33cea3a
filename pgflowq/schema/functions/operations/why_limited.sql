-- Says which limit would refuse one of these waiting tasks of a step now, and why. Null if none would.
-- It asks the limits themselves, since a lane is marked as held back only once a claim has visited it.
create or replace function pgflowq.why_limited(step pgflowq.steps, limiting pgflowq.steps, tasks pgflowq.candidate[])
returns text
language plpgsql as $$
declare
    at constant timestamptz := clock_timestamp();
begin
    if limiting.step_id <> step.step_id then
        tasks := array(
            select (pgflowq.lane_under(limiting, step, lane, body), message_id, due_at, body)::pgflowq.candidate
            from unnest(tasks)
        );
    end if;
    return (
        select format('the limit "%s"', c.limit_name)
            || case when c.is_per_key then ' for the key ' || to_json(c.key) else '' end
            || ', which ' || refused.why
        from unnest(pgflowq.charges_of(step, limiting, tasks)) c,
            lateral (select * from pgflowq.limit_state(c.limit_name, c.key, at) offset 0) s,
            lateral (select s.next_start_at + make_interval(secs => (c.cost - 1) * s.spacing_seconds)) r (room_at),
            lateral (
                select case
                    -- pause_limit stores a pause without an end as a hundred years.
                    when s.paused_until > at + interval '50 years' then 'is paused until it is resumed'
                    when s.paused_until is not null then 'is paused until ' || pgflowq.time_in_words(s.paused_until)
                    when c.cost > s.free_permits and s.free_permits <= 0 then 'is full'
                    when c.cost > s.free_permits then format('is too full for a cost of %s', c.cost)
                    when r.room_at > at then 'has spent its rate until ' || pgflowq.time_in_words(r.room_at)
                    when s.reserved_for <> c.lane then 'is keeping its room for a task that has waited longer'
                end
            ) refused (why)
        where refused.why is not null
        order by s.paused_until desc nulls last, c.place, c.limit_name
        limit 1
    );
end
$$;
