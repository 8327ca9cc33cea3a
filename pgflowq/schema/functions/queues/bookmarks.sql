-- Finding the first message of each lane, however many lanes and dead rows there are.

-- The first waiting message of each lane of a queue, for a caller that looks again and again.
-- It keeps the `bookmark` and passes it back. That is null, unless reading every lane from its
-- start has become dear. README.md explains why, under "Bookmarks".
--
-- With `is_sample`, these are only the next of many lanes, enough to fill the `budgets`.
-- Keyed lanes are left out. With `has_turns` the queue may have some: see lines_of_queue.
create or replace function pgflowq.read_lanes(
    queue text, prefix text, inout bookmark jsonb, budgets integer[] default null,
    out heads pgflowq.lane_head[], out is_sample boolean, out has_turns boolean
)
language plpgsql as $$
declare
    short_name text;
    lanes_index oid;
    entries bigint;
    checkpoint jsonb;
    sweep_at timestamptz;
begin
    select pgmq_name, to_regclass('pgmq.waiting_' || pgmq_name), false, q.has_turns
    into short_name, lanes_index, is_sample, has_turns
    from pgflowq.queues q where queue_name = queue and not paused;
    if not found then
        heads := '{}';
        is_sample := false;
        return;
    end if;

    if bookmark ? 'sweep_at' then
        -- This comes first, so that the read sees the messages of the senders that have finished.
        checkpoint := pgflowq.advance_checkpoint(short_name, bookmark -> 'checkpoint');
        sweep_at := bookmark ->> 'sweep_at';
    end if;

    if sweep_at > clock_timestamp() and bookmark #>> '{checkpoint,read_up_to}' is not null then
        execute 'select pgflowq_queues.resume_' || short_name || '($1, $2, $3)' into heads
        using prefix, bookmark -> 'heads', (bookmark #> '{checkpoint,read_up_to}')::bigint;
    else
        entries := pg_stat_get_xact_tuples_returned(lanes_index);
        if bookmark ? 'after_lane' then
            select * into heads, bookmark
            from pgflowq.sample_lanes(
                short_name, bookmark ->> 'after_lane', (select max(b) from unnest(budgets) b)
            );
            is_sample := bookmark is not null;
        else
            execute 'select pgflowq_queues.lanes_' || short_name || '($1, $1, null)' into heads
            using prefix;
            bookmark := null;
        end if;
        entries := pg_stat_get_xact_tuples_returned(lanes_index) - entries - cardinality(heads);
        sweep_at := clock_timestamp() + pgflowq.sweep_interval(entries);
        if sweep_at is null then
            return;
        end if;
    end if;
    bookmark := jsonb_build_object('sweep_at', sweep_at, 'checkpoint', checkpoint, 'heads', heads);
end
$$;

-- Works out `read_up_to`: a message id at or below which no more messages are going to appear.
--
-- Ids are not committed in order. But a sender locks the queue's table before it draws one. So the
-- checkpoint notes the last id and who holds that lock, and moves up to the id once they have gone.
-- It gives them five seconds. What they commit later is left to a sweep.
create or replace function pgflowq.advance_checkpoint(short_name text, checkpoint jsonb)
returns jsonb
language plpgsql as $$
declare
    noted_at constant timestamptz := checkpoint ->> 'noted_at';
    read_up_to bigint := checkpoint ->> 'read_up_to';
    last_id bigint;
    writers text[];
    awaited text[];
begin
    -- Reading pg_locks holds up the server's lock manager for a moment, so it is done sparingly.
    if read_up_to is not null and noted_at > clock_timestamp() - interval '50ms' then
        return checkpoint;
    end if;
    last_id := pg_sequence_last_value(to_regclass('pgmq.q_' || short_name || '_msg_id_seq'));
    if last_id - read_up_to between 0 and 16 then
        return checkpoint;
    end if;

    writers := array(
        select virtualtransaction from pg_locks
        where relation = to_regclass('pgmq.q_' || short_name) and mode = 'RowExclusiveLock'
            and database = (select oid from pg_database where datname = current_database())
            and pid is distinct from pg_backend_pid()
    );
    if checkpoint -> 'awaited' ?| writers and noted_at > clock_timestamp() - interval '5s' then
        return checkpoint;
    end if;

    -- Whoever was a writer last time too has had its five seconds.
    awaited := array(select w from unnest(writers) w where (checkpoint -> 'writers' ? w) is not true);
    read_up_to := case awaited when '{}' then last_id else (checkpoint ->> 'last_id')::bigint end;
    return jsonb_build_object(
        'read_up_to', read_up_to, 'last_id', last_id, 'writers', writers, 'awaited', awaited,
        'noted_at', clock_timestamp()
    );
end
$$;

-- The next few lanes of a flow queue that has many, and the bookmark from which to go on. That is
-- null if these are all. Higher priorities come first, and the lanes of each take turns.
create or replace function pgflowq.sample_lanes(
    short_name text, after_lane text, wanted integer,
    out heads pgflowq.lane_head[], out bookmark jsonb
)
language plpgsql as $$
declare
    -- Each lane may have only one task.
    size constant integer := greatest(16, wanted);
begin
    -- `;` comes just after `:`, so each step skips all the lanes of one priority.
    execute format(
        $sample$
        with recursive first_lane (lane) as (
            select (pgflowq_queues.lanes_%1$s('', '', 1))[1].lane
            union all
            select (pgflowq_queues.lanes_%1$s('', split_part(lane, ':', 1) || ';', 1))[1].lane
            from first_lane where lane is not null
        )
        select array(
            select head from (
                select priority || ':' from first_lane, pgflowq.priority_of_lane(lane) priority
                where priority is not null order by priority desc
            ) present (prefix), lateral (
                select h from unnest(pgflowq_queues.lanes_%1$s(prefix, prefix || $1, $2)) h
                union all
                select h from unnest(pgflowq_queues.lanes_%1$s(prefix, prefix, $2)) h
                where h.lane collate "C" < prefix || $1
            ) in_turn (head)
            limit $2
        )
        $sample$,
        short_name
    ) into heads using substr(after_lane, strpos(after_lane, ':') + 1) || chr(1), size;
    if cardinality(heads) = size then
        bookmark := jsonb_build_object('after_lane', heads[size].lane);
    end if;
end
$$;

-- How long to wait before repeating a read that stepped over so many dead index entries. It is null
-- if they were too few to matter. Such reads then take about a hundredth of a core.
create or replace function pgflowq.sweep_interval(dead_entries bigint)
returns interval
language sql immutable
return case when dead_entries > 2000 then make_interval(secs => least(dead_entries / 50000.0, 60)) end;
