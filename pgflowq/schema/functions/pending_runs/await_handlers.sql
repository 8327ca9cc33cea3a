-- Holds the lanes of ordered runs until the handlers of these tasks, which are being withdrawn, have stopped.
-- The three arrays have an item for each task, whose message must still be in the queue. A task that is
-- not running has no token.
create or replace function pgflowq.await_handlers(queue text, run_ids uuid[], tokens bigint[], message_ids bigint[])
returns void
language plpgsql as $$
declare
    -- A worker kills a handler that has not stopped two seconds after it was told to.
    time_to_stop constant interval := '3s';
begin
    if not exists (
        select from pgflowq.keyed_runs where run_id = any (pgflowq.outermost_runs(run_ids)) and lane is not null
    ) or to_regclass(pgflowq.queue_table(queue)) is null then
        return;
    end if;
    -- The lock keeps a lease from being renewed past the time that is read here.
    execute format(
        $await$
        insert into pgflowq.stopping_handlers (token, run_id, lane, expires_at)
        select t.token, k.run_id, k.lane,
            greatest((select vt from %s where msg_id = t.message_id for update), clock_timestamp()) + $4
        from unnest($1, $2, $3) as t (run_id, token, message_id), lateral (
            select run_id, lane from pgflowq.keyed_runs
            where run_id = (select coalesce(root_run_id, run_id) from pgflowq.runs where run_id = t.run_id)
                and lane is not null
            offset 0
        ) k
        where t.token is not null
        $await$,
        pgflowq.queue_table(queue)
    ) using run_ids, tokens, message_ids, time_to_stop;
end
$$;
