-- The order in which the lanes of keys are served.
--
-- A task whose step has `fair_by`, or a limit with `per`, waits in a lane for its key. There may be too many of those
-- to read. So a row of `turns` says that a keyed lane may have work from `due_at` on, and the turns of the lanes that
-- differ only in their innermost keys form a line. A claim takes the first turns of a line, and gives each lane that
-- still has messages a new turn at the back. Its cost therefore does not depend on how many keys there are.
--
-- If `fair_by` differs from the limits' `per`, there are two levels: the lane of the `fair_by` key is the line of the
-- lanes of the limits' keys. So a tenant with many hosts still gets one turn.
--
-- Whoever sends or returns a message inserts a turn in the same transaction, without looking for an existing one. So a
-- start waits for nobody, and next_lanes drops the duplicates later.

-- Wakes a queue's workers for messages that have been sent or put back. Those of them that are in keyed lanes must
-- be given in `keyed`, since a claim finds such a lane only through its turn.
create function announce_messages(queue text, channel text, keyed lane_head[])
returns void
language plpgsql as $$
begin
    if keyed is null then
        perform notify_at_commit(channel);
    else
        perform add_turns(queue, array_agg(lane), array_agg(due_at)) from unnest(keyed);
        perform notify_at_commit(turns_channel(queue));
    end if;
end
$$;

-- The channel that has a queue's workers look at its turns too. The queue's own has them look only at its lanes,
-- so that a task without keys pays nothing for those with.
create function turns_channel(queue text)
returns text
language sql immutable
return queue_table(queue) || '.turns';

-- Gives keyed lanes a turn, and the lines above them too. Whatever may let a lane go on calls this in
-- the same transaction. It only inserts, so it waits for nobody. Lanes without keys are left out.
create function add_turns(queue text, lanes text[], due_at timestamptz[] default null)
returns void
language plpgsql as $$
begin
    with recursive turn (lane, due_at) as (
        select lane, min(greatest(given.due_at, now()))
        from unnest(lanes, due_at) as given (lane, due_at)
        where is_keyed(lane)
        group by lane
        union
        select line_of(lane), turn.due_at from turn
        where is_keyed(line_of(lane))
    )
    insert into turns (queue_name, line, lane, due_at)
    select queue, line_of(lane), lane, min(turn.due_at) from turn group by lane;
end
$$;

-- Offers a claim the due messages of the lanes whose turn it is, one of each and then a second of each.
-- Also returns the lanes, and the lines of lanes, that had nothing to offer. It ends no turn: see end_turns.
--
-- With two levels, each lane of the line is a line itself, and its own lanes share its turn.
create function offer_turns(
    queue text, line text, levels integer, wanted integer,
    out candidates candidate[], out idle_lanes text[], out idle_lines text[]
)
language plpgsql as $$
declare
    outer_lanes constant text[] := next_lanes(queue, array[line], wanted);
    share constant integer := ceil(wanted::numeric / greatest(cardinality(outer_lanes), 1));
    lanes text[] := outer_lanes;
    shares integer[] := array_fill(share, array[cardinality(outer_lanes)]);
begin
    if levels > 1 then
        select array_agg(lane order by place), array_agg(lane_share order by place) into lanes, shares
        from (
            select lane, place,
                ceil(share::numeric / count(*) over (partition by line_of(lane))) as lane_share
            from unnest(next_lanes(queue, outer_lanes, share)) with ordinality as l (lane, place)
        ) shared;
        idle_lines := array(select unnest(outer_lanes) except select line_of(unnest(lanes)));
    end if;

    candidates := peek_messages(queue, lanes, shares, clock_timestamp());
    idle_lanes := array(select unnest(lanes) except select lane from unnest(candidates));
    candidates := array(
        select (lane, message_id, due_at, run_id, item)::candidate
        from (
            select *, min(ordinality) over outer_lane as place,
                row_number() over (outer_lane order by place_in_lane, ordinality) as round
            from (
                select *, row_number() over (partition by lane order by ordinality) as place_in_lane
                from unnest(candidates) with ordinality
            ) c
            window outer_lane as (partition by case levels when 1 then lane else line_of(lane) end)
        ) c
        order by round, place
        limit wanted
    );
end
$$;

-- The lanes whose turn it is in each of `lines`, in order, and `most` of each at most. The caller holds
-- the lock of the lines, and ends the turns that it uses.
create function next_lanes(queue text, lines text[], most integer)
returns text[]
language plpgsql as $$
declare
    asked_at constant timestamptz := clock_timestamp();
    lanes text[];
    repeated text[];
begin
    loop
        lanes := array(
            select t.lane from unnest(lines) as wanted (line), lateral (
                select lane from turns
                where queue_name = queue and line = wanted.line and due_at <= asked_at
                order by due_at limit most
            ) t
        );
        repeated := array(select lane from unnest(lanes) lane group by lane having count(*) > 1);
        exit when repeated = '{}';
        -- A lane that was sent to a thousand times has a thousand turns, and keeps the first.
        delete from turns where ctid = any (array(
            select later.ctid from unnest(repeated) as r (lane), lateral (
                select ctid from turns where lane = r.lane order by due_at offset 1
            ) later
        ));
    end loop;
    return lanes;
end
$$;

-- Ends the turns of lanes that a claim has visited. One that still has messages goes to the back of its
-- line, or waits until its first is due, or until the time given for it in `held`. The `lanes`
-- are in the order in which they were last served, and so will be their next turns.
--
-- The turns are deleted before the lanes are read. So a message is either seen here, or was sent by a
-- transaction whose own turn is still there.
create function end_turns(
    queue text, lanes text[], held held_lane[], idle_lines text[]
)
returns void
language plpgsql as $$
declare
    visited constant text[] := array(select lane from unnest(held)) || lanes;
    lines constant text[] := idle_lines || array(
        select line_of(lane) from unnest(visited) with ordinality as v (lane, place)
        where is_keyed(line_of(lane))
        group by 1 order by max(place)
    );
    heads candidate[];
begin
    delete from turns where lane = any (visited || lines);
    heads := peek_messages(queue, lanes, null, 'infinity');
    insert into turns (queue_name, line, lane, due_at, held_by)
    select queue, line_of(lane), lane, greatest(due_at, clock_timestamp()), null
    from unnest(heads)
    union all
    select queue, line_of(lane), lane, due_at, held_by from unnest(held);

    -- A line that is itself a lane gets its next turn when the first in it is due.
    insert into turns (queue_name, line, lane, due_at)
    select queue, line_of(l.line), l.line, greatest(first_turn.due_at, clock_timestamp())
    from unnest(lines) as l (line), lateral (
        select due_at from turns
        where queue_name = queue and line = l.line order by due_at limit 1
    ) first_turn;
end
$$;

-- The lines of a queue in which keyed lanes wait, each with the time of its first turn. They have the
-- names and the form of the queue's other lanes, but no first message.
create function lines_of_queue(queue text, out heads lane_head[])
language plpgsql as $$
declare
    head lane_head := ('', null, null);
begin
    heads := '{}';
    loop
        select line, due_at, null into head from turns
        where queue_name = queue and line > head.lane and line < '~'
        order by line, due_at
        limit 1;
        exit when not found;
        heads := heads || head;
    end loop;
end
$$;

-- Gives a turn now to lanes that wait for these limits and keys, each as `name:key`. The caller holds
-- the limits' locks. Waking only the first few keeps one freed permit from stirring thousands of lanes.
create function wake_held_lanes(holders text[], most_of_each integer default null)
returns void
language plpgsql as $$
declare
    batch record;
begin
    for batch in
        with woken as (
            delete from turns where ctid = any (array(
                select t.ctid from unnest(holders) holder, lateral (
                    select ctid from turns where held_by = holder order by due_at limit most_of_each
                ) t
            ))
            returning queue_name, lane
        )
        select queue_name, array_agg(lane) as lanes from woken group by queue_name
    loop
        perform add_turns(batch.queue_name, batch.lanes);
    end loop;
end
$$;
