-- Each lane that has waiting messages, with the time at which its first is due. It costs one
-- index probe for each lane, however long they are. A paused queue shows none. With a
-- prefix, only the lanes that start with it are visited. Keyed lanes are shown as their line.
create or replace function pgflowq.waiting_lanes(queue text, prefix text default '')
returns table (lane text, due_at timestamptz)
language plpgsql as $$
begin
    return query
    select h.lane, h.due_at from pgflowq.read_lanes(queue, prefix, null) lanes,
        unnest(lanes.heads || case when lanes.has_turns then pgflowq.lines_of_queue(queue) end) h;
end
$$;
