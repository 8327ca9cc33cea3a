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
