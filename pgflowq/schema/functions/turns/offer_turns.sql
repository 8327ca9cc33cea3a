-- Offers a claim the due messages of the lanes whose turn it is, one of each and then a second of each.
-- Also returns the lanes, and the lines of lanes, that had nothing to offer. It ends no turn: see end_turns.
--
-- With two levels, each lane of the line is a line itself, and its own lanes share its turn.
create or replace function pgflowq.offer_turns(
    queue text, line text, levels integer, wanted integer,
    out candidates pgflowq.candidate[], out idle_lanes text[], out idle_lines text[]
)
language plpgsql as $$
declare
    outer_lanes constant text[] := pgflowq.next_lanes(queue, array[line], wanted);
    share constant integer := ceil(wanted::numeric / greatest(cardinality(outer_lanes), 1));
    lanes text[] := outer_lanes;
    shares integer[] := array_fill(share, array[cardinality(outer_lanes)]);
begin
    if levels > 1 then
        select array_agg(lane order by place), array_agg(lane_share order by place) into lanes, shares
        from (
            select lane, place,
                ceil(share::numeric / count(*) over (partition by pgflowq.line_of(lane))) as lane_share
            from unnest(pgflowq.next_lanes(queue, outer_lanes, share)) with ordinality as l (lane, place)
        ) shared;
        idle_lines := array(select unnest(outer_lanes) except select pgflowq.line_of(unnest(lanes)));
    end if;

    candidates := pgflowq.peek_messages(queue, lanes, shares, clock_timestamp());
    idle_lanes := array(select unnest(lanes) except select lane from unnest(candidates));
    candidates := array(
        select (lane, message_id, due_at, body)::pgflowq.candidate
        from (
            select *, min(ordinality) over outer_lane as place,
                row_number() over (outer_lane order by place_in_lane, ordinality) as round
            from (
                select *, row_number() over (partition by lane order by ordinality) as place_in_lane
                from unnest(candidates) with ordinality
            ) c
            window outer_lane as (partition by case levels when 1 then lane else pgflowq.line_of(lane) end)
        ) c
        order by round, place
        limit wanted
    );
end
$$;
