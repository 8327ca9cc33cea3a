-- Makes a PGMQ queue: its table, its archive and its row in pgmq.meta.
--
-- In PGMQ 1.5, pgmq.create adds the tables to the extension. Only the extension's owner may do
-- that, and pg_dump then leaves them out. The columns are those of the installed version.
create or replace function pgflowq.create_pgmq_queue(short_name text)
returns void
language plpgsql as $$
begin
    execute format(
        $ddl$
        create table pgmq.q_%1$s (like pgmq.message_record, primary key (msg_id));
        alter table pgmq.q_%1$s
            alter msg_id add generated always as identity,
            alter read_ct set default 0, alter read_ct set not null,
            alter enqueued_at set default now(), alter enqueued_at set not null,
            alter vt set not null;

        create table if not exists pgmq.a_%1$s (
            like pgmq.q_%1$s including defaults,
            archived_at timestamptz not null default now(),
            primary key (msg_id)
        );
        create index if not exists archived_at_idx_%1$s on pgmq.a_%1$s (archived_at);
        $ddl$,
        short_name
    );
    perform pgflowq.protect_subscribers(
        format('The queue "%s" cannot be created', short_name), 'PQ005', 'pgmq', 'q_' || short_name
    );
    insert into pgmq.meta (queue_name, is_partitioned, is_unlogged)
    values (short_name, false, false)
    on conflict do nothing;
end
$$;
