-- Finds, for each queue, the work that should have moved on and has not, with one run as an
-- example:
--
--   dropped   The queue's table is gone.
--   expired   Leases expired more than `patience` ago, and no worker has taken the tasks over.
--   slow      Tasks without a timeout have been running for longer than `slow_after`.
--   unsent    Tasks have no message. Only the first few thousand of the oldest runs are checked.
create or replace function pgflowq.stalled_tasks(patience interval, slow_after interval)
returns table (kind text, queue text, tasks bigint, example text)
language plpgsql security definer as $$
declare
    queue_kind pgflowq.queue_kind;
    existing text[] := '{}';
    candidates pgflowq.task_ref[];
    leased_messages pgflowq.leased_message[];
begin
    for queue, queue_kind in select q.queue_name, q.face from pgflowq.queues q order by 1 loop
        if to_regclass(pgflowq.queue_table(queue)) is null then
            return query select 'dropped', queue, 0::bigint, null;
            continue;
        end if;
        existing := existing || queue;
        execute format(
            $leases$
            select count(*) filter (where vt < $1),
                array_agg((msg_id, read_ct, 0, message, null)::pgflowq.leased_message)
                    filter (where $2 and vt >= $1)
            from %s where headers -> 'leased' is not null
            $leases$,
            pgflowq.queue_table(queue)
        ) into tasks, leased_messages using now() - patience, queue_kind = 'flows';
        return query select 'expired', queue, tasks, null where tasks > 0;

        return query
        select 'slow', queue, count(*), min(t.run_id::text)
        from unnest(pgflowq.read_task_messages(leased_messages)) m, lateral (
            select run_id from pgflowq.step_tasks
            where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
                and status = 'started' and started_at < now() - slow_after
            offset 0
        ) t
        where (select timeout from pgflowq.steps where step_id = m.step_id) is null
        having count(*) > 0;
    end loop;

    candidates := array(
        select (r.run_id, t.step_id, t.task_index)::pgflowq.task_ref
        from (
            (select run_id from pgflowq.stopped_runs_with_tasks order by run_id limit 5000)
            union
            (
                select run_id from pgflowq.incomplete_runs where status = 'started'
                order by run_id limit 5000
            )
            order by run_id
        ) r, lateral (
            select step_id, task_index from pgflowq.unfinished_tasks
            where run_id = r.run_id and queue_name = any (existing) offset 0
        ) t
        limit 5000
    );
    -- A task that ends during the check seems to have lost its message, so the check is made twice.
    candidates := pgflowq.tasks_without_messages(pgflowq.tasks_without_messages(candidates));
    return query
    select 'unsent', t.queue_name, count(*), min(s.run_id::text)
    from unnest(candidates) s, lateral (
        select queue_name from pgflowq.unfinished_tasks
        where run_id = s.run_id and step_id = s.step_id and task_index = s.task_index offset 0
    ) t
    group by t.queue_name;
end
$$;
