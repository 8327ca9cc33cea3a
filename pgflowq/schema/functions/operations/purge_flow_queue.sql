-- Purges the next batch of a flow queue's waiting messages, with ids above `after` and at most
-- `up_to`. The first call passes a null `up_to` and is given the queue's highest id, so that
-- messages sent during the purge are kept. `reached` is the next call's `after`, or null at the
-- end.
--
-- A task's message would be sent again if it were only deleted, so the task's root run is cancelled
-- instead. Failure handlers keep their messages, because they clean up after stopped runs.
create or replace function pgflowq.purge_flow_queue(
    queue text, after bigint, inout up_to bigint, batch_size integer,
    out reached bigint, out cancelled_runs integer, out deleted_messages integer
)
language plpgsql security definer as $$
declare
    waiting pgflowq.leased_message[];
    run_ids uuid[];
    orphan_message_ids bigint[];
    stops pgflowq.run_stop[];
begin
    if up_to is null then
        execute format('select max(msg_id) from %s', pgflowq.queue_table(queue)) into up_to;
    end if;
    execute format(
        $next$
        select array_agg((msg_id, read_ct, 0, message, null)::pgflowq.leased_message), max(msg_id)
        from (
            select * from %s where msg_id > $1 and msg_id <= $2 and (headers ? 'leased') is not true
            order by msg_id limit $3
        ) m
        $next$,
        pgflowq.queue_table(queue)
    ) into waiting, reached using after, up_to, batch_size;

    select array_agg(t.run_id) filter (where t.run_id is not null),
        coalesce(array_agg(m.message_id) filter (where t.run_id is null), '{}')
    into run_ids, orphan_message_ids
    from unnest(pgflowq.read_task_messages(waiting)) m left join lateral (
        select run_id from pgflowq.unfinished_tasks
        where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
            and queue_name = queue and message_id = m.message_id
        -- `offset 0` keeps this a separate index lookup for each message.
        offset 0
    ) t on true;

    perform pgflowq.lock_runs(run_ids);
    stops := array(
        select (run_id, 'cancelled', null, null, null)::pgflowq.run_stop
        from pgflowq.runs
        where finished_at is null and run_id = any (array(
            select coalesce(root_run_id, run_id) from pgflowq.runs
            where run_id = any (run_ids) and finished_at is null
        ))
    );
    perform pgflowq.stop_runs(stops);
    perform pgflowq.delete_messages(queue, orphan_message_ids);
    cancelled_runs := cardinality(stops);
    deleted_messages := cardinality(orphan_message_ids);
end
$$;
