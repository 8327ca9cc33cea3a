-- Drops a queue's PGMQ tables with their messages, and returns whether there were any. It is for
-- the schema's owner. In PGMQ 1.5, pgmq.drop_queue refuses tables that are not the extension's.
create or replace function pgflowq.drop_queue(queue text)
returns boolean
language plpgsql as $$
declare
    short_name text;
begin
    perform pg_advisory_xact_lock(hashtextextended('pgflowq.queues', 0));
    select pgmq_name into short_name from pgflowq.queues where queue_name = queue;
    if not found or to_regclass(pgflowq.queue_table(queue)) is null then
        return false;
    end if;
    execute format('drop table if exists pgmq.q_%1$s, pgmq.a_%1$s', short_name);
    delete from pgmq.meta where queue_name = short_name;
    delete from pgflowq.turns where queue_name = queue;
    return true;
end
$$;
