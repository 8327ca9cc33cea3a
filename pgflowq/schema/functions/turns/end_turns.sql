-- Ends the turns of lanes that a claim has visited. One that still has messages goes to the back of its
-- line, or waits until its first is due, or until the time given for it in `held`. The `lanes`
-- are in the order in which they were last served, and so will be their next turns.
--
-- The turns are deleted before the lanes are read. So a message is either seen here, or was sent by a
-- transaction whose own turn is still there.
create or replace function pgflowq.end_turns(
    queue text, lanes text[], held pgflowq.held_lane[], idle_lines text[]
)
returns void
language plpgsql as $$
declare
    visited constant text[] := array(select lane from unnest(held)) || lanes;
    lines constant text[] := idle_lines || array(
        select pgflowq.line_of(lane) from unnest(visited) with ordinality as v (lane, place)
        where starts_with(pgflowq.line_of(lane), '~')
        group by 1 order by max(place)
    );
    heads pgflowq.candidate[];
begin
    delete from pgflowq.turns where lane = any (visited || lines);
    heads := pgflowq.peek_messages(queue, lanes, null, 'infinity');
    insert into pgflowq.turns (queue_name, line, lane, due_at, held_by)
    select queue, pgflowq.line_of(lane), lane, greatest(due_at, clock_timestamp()), null
    from unnest(heads)
    union all
    select queue, pgflowq.line_of(lane), lane, due_at, held_by from unnest(held);

    -- A line that is itself a lane gets its next turn when the first in it is due.
    insert into pgflowq.turns (queue_name, line, lane, due_at)
    select queue, pgflowq.line_of(l.line), l.line, greatest(first_turn.due_at, clock_timestamp())
    from unnest(lines) as l (line), lateral (
        select due_at from pgflowq.turns
        where queue_name = queue and line = l.line order by due_at limit 1
    ) first_turn;
end
$$;
