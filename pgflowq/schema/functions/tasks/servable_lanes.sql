-- The waiting lanes that a worker can take from. One without a priority is none of the engine's
-- making, and any worker clears it.
create or replace function pgflowq.servable_lanes(
    queue text, steps jsonb, own_commit text, pinned_only boolean
)
returns table (lane text, due_at timestamptz, priority integer, step_key text, is_solo boolean)
language plpgsql as $$
begin
    return query
    select l.lane, l.due_at, l.priority, split_part(l.lane, ':', 2), l.lane like '%:solo'
    from (
        select w.*, case when w.lane like '_:%:%:%' and ascii(w.lane) between 48 and 57
            then ascii(w.lane) - 48
        end as priority
        from pgflowq.waiting_lanes(queue) w
    ) l
    where l.priority is null or pgflowq.can_serve_lane(l.lane, steps, own_commit, pinned_only);
end
$$;
