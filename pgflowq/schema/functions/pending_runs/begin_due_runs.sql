-- Takes the turns that are due in the line `runs`, and begins the first run of each of their lanes, unless
-- it has begun, is still being debounced, or a handler of an earlier run is still stopping. It never waits.
-- Returns in how many seconds to call it again, or null if the line is empty.
create or replace function pgflowq.begin_due_runs()
returns double precision
language plpgsql security definer as $$
declare
    batch_size constant integer := 500;
    first_due_at timestamptz := (
        select due_at from pgflowq.turns where queue_name = '' and line = 'runs' order by due_at limit 1
    );
    lanes text[];
    held_lanes text[];
    held_until timestamptz[];
    firsts pgflowq.keyed_runs[];
    begun pgflowq.keyed_runs[];
begin
    if (first_due_at <= clock_timestamp()) is not true then
        return extract(epoch from first_due_at - clock_timestamp());
    elsif not pg_try_advisory_xact_lock(hashtextextended('pgflowq.turns', 0)) then
        return 0.005;
    end if;

    lanes := pgflowq.next_lanes('', '{runs}', batch_size);
    if cardinality(lanes) = batch_size then
        -- The newest come too, so that one tenant's great batch does not keep the others out of their queues.
        lanes := array(
            select unnest(lanes) union (
                select lane from pgflowq.turns
                where queue_name = '' and line = 'runs' and due_at <= now()
                order by due_at desc limit batch_size
            )
        );
    end if;
    -- As in end_turns, the turns go before the lanes are read.
    delete from pgflowq.turns where lane = any (lanes);
    if exists (select from pgflowq.stopping_handlers where lane = any (lanes)) then
        delete from pgflowq.stopping_handlers where token = any (array(
            select token from pgflowq.stopping_handlers where lane = any (lanes) and expires_at <= now()
            for update skip locked
        ));
        select array_agg(lane), array_agg(expires_at) into held_lanes, held_until
        from pgflowq.stopping_handlers where lane = any (lanes);
        -- A report brings the next turn sooner. This one is for a worker that is lost.
        perform pgflowq.add_turns('', held_lanes, held_until);
        lanes := array(select lane from unnest(lanes) lane where lane not in (select unnest(held_lanes)));
    end if;
    firsts := array(
        select first_run from unnest(lanes) as l (lane), lateral (
            select k as first_run from pgflowq.keyed_runs k where k.lane = l.lane order by place limit 1
        ) f
        where (first_run).place > 0
    );

    with locked as materialized (
        select f.* from unnest(firsts) f,
            lateral (select from pgflowq.runs where run_id = f.run_id for no key update skip locked) r
        where (f.due_at > clock_timestamp()) is not true
            and (f.other_lanes is null or pgflowq.runs_ahead(f, 1) = '{}')
    ),
    updated as (
        update pgflowq.keyed_runs k
        set place = 0, unique_key = case when k.due_at is null then k.unique_key end
        from locked f
        where k.run_id = any (array[f.run_id])
            -- A start may have put it off, or moved it to another lane, before we had its lock.
            and (k.lane, k.due_at) is not distinct from (f.lane, f.due_at)
        returning k
    )
    select coalesce(array_agg(k), '{}') into begun from updated;

    if cardinality(begun) < cardinality(firsts) then
        -- The end of a run in another lane gives this one no turn, so it looks again now and then.
        perform pgflowq.add_turns('', array_agg(lane), array_agg(greatest(
            due_at, clock_timestamp() + case when other_lanes is null then interval '50ms' else '500ms' end
        )))
        from unnest(firsts) where run_id not in (select run_id from unnest(begun));
    end if;
    perform pgflowq.begin_runs(begun);
    return (
        select greatest(extract(epoch from due_at - clock_timestamp()), 0) from pgflowq.turns
        where queue_name = '' and line = 'runs' order by due_at limit 1
    );
end
$$;
