-- Creates a queue unless it exists, and returns the channel on which its news is announced.
--
-- A message waits in a lane, named by its `lane` header. A lane holds what a consumer would
-- otherwise filter or sort by, such as priority, so that taking from it is one index range.
create or replace function pgflowq.ensure_queue(queue text, wanted_kind pgflowq.queue_kind)
returns text
language plpgsql security definer set lock_timeout = '5s' as $$
declare
    short_name text := pgflowq.pgmq_name(queue);
    queue_table text := pgflowq.queue_table(queue);
    existing_kind pgflowq.queue_kind;
begin
    -- A queue that exists takes no lock, so nobody waits for one that is being created.
    select face into existing_kind from pgflowq.queues where queue_name = queue;
    if not found or to_regclass(queue_table) is null then
        perform pg_advisory_xact_lock(hashtextextended('pgflowq.queues', 0));
        select face into existing_kind from pgflowq.queues where queue_name = queue;
    end if;

    if existing_kind <> wanted_kind then
        raise exception 'Queue "%" belongs to %, so % cannot use it.', queue,
            case existing_kind when 'celery' then 'Celery' else 'flows' end,
            case wanted_kind when 'celery' then 'Celery' else 'flows' end
            using errcode = 'PQ005', hint = 'Give one of them another queue.';
    end if;

    if exists (select from pg_tables where schemaname = 'pgmq' and tablename = 'q_' || short_name)
    then
        if existing_kind is not null then
            return queue_table;
        end if;
        raise exception 'Queue "%" is a PGMQ queue that pgflowq did not create.', queue
            using errcode = 'PQ005',
                hint = format('Choose another name, or run pgmq.drop_queue(%L).', short_name);
    end if;

    insert into pgflowq.queues (queue_name, pgmq_name, face)
    values (queue, short_name, wanted_kind)
    on conflict do nothing;
    perform pgflowq.create_pgmq_queue(short_name);
    execute format(
        $ddl$
        create index waiting_%2$s on %1$s ((coalesce(headers ->> 'lane', '') collate "C"), vt, msg_id)
            where headers -> 'leased' is null;
        create index leased_%2$s on %1$s (vt) where headers -> 'leased' is not null;
        alter table %1$s set (
            autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
            autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = off
        );
        $ddl$,
        queue_table, short_name
    );
    perform pgflowq.compile_queue(queue);
    return queue_table;
end
$$;
