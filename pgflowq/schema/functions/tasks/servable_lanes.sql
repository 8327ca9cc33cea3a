-- Those of the lanes that a worker can take from. One without a priority is none of the engine's
-- making, and any worker clears it.
create or replace function pgflowq.servable_lanes(
    heads pgflowq.lane_head[], steps jsonb, own_commit text, pinned_only boolean, own_environment text
)
returns table (
    lane text, due_at timestamptz, message_id bigint, priority integer, step_key text, is_solo boolean
)
language sql stable
begin atomic
    select l.*, split_part(l.lane, ':', 2), l.lane like '%:solo'
    from (select h.*, pgflowq.priority_of_lane(h.lane) as priority from unnest(heads) h) l
    where l.priority is null or pgflowq.can_serve_lane(l.lane, steps, own_commit, pinned_only, own_environment);
end;
