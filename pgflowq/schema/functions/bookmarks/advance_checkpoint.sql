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
