-- Purges the next waiting messages of a flow queue: those above `after`, up to `up_to`, which the
-- first call leaves null and is told. `reached` is the next call's `after`, or null at the end.
--
-- A task's message would be sent again if it were only deleted, so its run is cancelled instead,
-- from the root. Failure handlers keep their messages: they are the cleaning up.
create or replace function pgflowq.purge_flow_queue(
    queue text, after bigint, inout up_to bigint, batch_size integer,
    out reached bigint, out cancelled_runs integer, out deleted_messages integer
)
language plpgsql security definer as $$
declare
    waiting pgflowq.leased_message[];
    owners uuid[];
    strays bigint[];
    stops pgflowq.run_stop[];
begin
    if up_to is null then
        execute format('select max(msg_id) from %s', pgflowq.queue_table(queue)) into up_to;
    end if;
    execute format(
        $next$
        select array_agg((msg_id, read_ct, 0, message)::pgflowq.leased_message), max(msg_id)
        from (
            select * from %s where msg_id > $1 and msg_id <= $2 and (headers ? 'leased') is not true
            order by msg_id limit $3
        ) m
        $next$,
        pgflowq.queue_table(queue)
    ) into waiting, reached using after, up_to, batch_size;

    select array_agg(t.run_id) filter (where t.run_id is not null),
        coalesce(array_agg(m.message_id) filter (where t.run_id is null), '{}')
    into owners, strays
    from unnest(pgflowq.read_task_messages(waiting)) m left join lateral (
        select run_id from pgflowq.step_tasks
        where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
            and queue_name = queue and message_id = m.message_id and finished_at is null
        offset 0
    ) t on true;

    perform pgflowq.lock_runs(owners);
    stops := array(
        select (run_id, 'cancelled', null, null, null)::pgflowq.run_stop
        from pgflowq.runs
        where finished_at is null and run_id = any (array(
            select coalesce(root_run_id, run_id) from pgflowq.runs
            where run_id = any (owners) and finished_at is null
        ))
    );
    perform pgflowq.stop_runs(stops);
    perform pgflowq.delete_messages(queue, strays);
    cancelled_runs := cardinality(stops);
    deleted_messages := cardinality(strays);
end
$$;
