-- For each queue, what should have moved and has not, with one of its runs as an example:
--   `dropped`  the queue's table is gone
--   `expired`  leases that ran out over `patience` ago, which no worker has taken over
--   `slow`     tasks without a timeout that have been running for over `slow_after`
--   `unsent`   tasks without a message, among the first few thousand of the oldest runs
create or replace function pgflowq.stalled_tasks(patience interval, slow_after interval)
returns table (kind text, queue text, tasks bigint, example text)
language plpgsql security definer as $$
declare
    face pgflowq.queue_kind;
    intact text[] := '{}';
    suspects pgflowq.task_ref[];
    held pgflowq.leased_message[];
begin
    for queue, face in select q.queue_name, q.face from pgflowq.queues q order by 1 loop
        if to_regclass(pgflowq.queue_table(queue)) is null then
            return query select 'dropped', queue, 0::bigint, null;
            continue;
        end if;
        intact := intact || queue;
        execute format(
            $leases$
            select count(*) filter (where vt < $1),
                array_agg((msg_id, read_ct, 0, message)::pgflowq.leased_message)
                    filter (where $2 and vt >= $1)
            from %s where headers -> 'leased' is not null
            $leases$,
            pgflowq.queue_table(queue)
        ) into tasks, held using now() - patience, face = 'flows';
        return query select 'expired', queue, tasks, null where tasks > 0;

        return query
        select 'slow', queue, count(*), min(t.run_id::text)
        from unnest(pgflowq.read_task_messages(held)) m, lateral (
            select run_id from pgflowq.step_tasks
            where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
                and status = 'started' and started_at < now() - slow_after
            offset 0
        ) t
        where (select timeout from pgflowq.steps where step_id = m.step_id) is null
        having count(*) > 0;
    end loop;

    suspects := array(
        select (r.run_id, t.step_id, t.task_index)::pgflowq.task_ref
        from (
            (select run_id from pgflowq.stopped_runs_with_tasks order by run_id limit 5000)
            union
            (select run_id from pgflowq.runs where status = 'started' order by status, run_id limit 5000)
            order by run_id
        ) r, lateral (
            select step_id, task_index from pgflowq.step_tasks
            where run_id = r.run_id and finished_at is null and queue_name = any (intact) offset 0
        ) t
        limit 5000
    );
    -- A task that ends during the first look seems to have lost its message. The second drops it.
    suspects := pgflowq.tasks_without_messages(pgflowq.tasks_without_messages(suspects));
    return query
    select 'unsent', t.queue_name, count(*), min(s.run_id::text)
    from unnest(suspects) s, lateral (
        select queue_name from pgflowq.step_tasks
        where run_id = s.run_id and step_id = s.step_id and task_index = s.task_index offset 0
    ) t
    group by t.queue_name;
end
$$;
