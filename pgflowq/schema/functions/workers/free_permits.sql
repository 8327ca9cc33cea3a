-- Frees the permits of handlers that have stopped, and wakes every queue that may be waiting for one.
create or replace function pgflowq.free_permits(tokens bigint[])
returns void
language plpgsql as $$
declare
    names text[];
begin
    with freed as (delete from pgflowq.limit_permits where token = any (tokens) returning limit_name)
    select array_agg(distinct limit_name) into names from freed;

    perform pgflowq.notify_at_commit(pgflowq.queue_table(queue_name))
    from (select distinct queue_name from pgflowq.steps where limit_name = any (names)) limited;
end
$$;
