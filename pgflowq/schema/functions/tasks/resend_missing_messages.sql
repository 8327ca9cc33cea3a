-- Sends new messages for unfinished tasks whose own are gone, as after a purge through PGMQ or a
-- restore without the queue. Each call checks the next slice of tasks, whichever worker makes it.
-- The tasks of a run that stays locked are left for the next pass. Returns how many it dealt with.
create or replace function pgflowq.resend_missing_messages(slice integer default 2000)
returns integer
language plpgsql security definer as $$
declare
    place pgflowq.message_audit;
    tasks pgflowq.task_ref[];
    missing pgflowq.task_ref[];
    locked uuid[];
    batch record;
    message_ids bigint[];
begin
    select * into place from pgflowq.message_audit for update skip locked;
    if not found then
        return 0;
    end if;

    perform pgflowq.forget_idle_stopped_runs(slice);

    tasks := array(
        select (r.run_id, coalesce(t.step_id, 0), coalesce(t.task_index, 0))::pgflowq.task_ref
        from (
            (
                select run_id from pgflowq.incomplete_runs
                where status = 'started' and run_id >= place.run_id
                order by run_id limit slice + 1
            )
            union
            (
                select run_id from pgflowq.stopped_runs_with_tasks
                where run_id >= place.run_id order by run_id limit slice + 1
            )
            order by run_id offset 0
        ) r left join lateral (
            select * from (
                (
                    select step_id, task_index from pgflowq.run_tasks
                    where run_id = r.run_id and (step_id, task_index) > (
                        case r.run_id when place.run_id then place.step_id else 0 end, place.task_index
                    )
                    order by step_id, task_index limit slice
                )
                union all
                select step_id, 0 from pgflowq.embedded_tasks
                where run_id = r.run_id and (r.run_id <> place.run_id or step_id > place.step_id)
            ) t
            order by step_id, task_index
        ) t on true
        limit slice
    );
    if cardinality(tasks) = slice then
        update pgflowq.message_audit
        set run_id = tasks[slice].run_id, step_id = tasks[slice].step_id,
            task_index = tasks[slice].task_index;
    elsif place.task_index >= 0 then
        update pgflowq.message_audit set run_id = default, step_id = default, task_index = default;
    end if;

    missing := pgflowq.tasks_without_messages(tasks);
    if cardinality(missing) = 0 then
        return 0;
    end if;
    locked := pgflowq.try_lock_runs(array(select distinct run_id from unnest(missing)));
    missing := pgflowq.tasks_without_messages(
        array(select m from unnest(missing) m where m.run_id = any (locked))
    );
    perform pgflowq.separate_tasks(array(
        select (run_id, step_id)::pgflowq.step_ref from unnest(missing)
    ));

    for batch in
        select t.queue_name, array_agg(m) as tasks, array_agg(t.lane) as lanes,
            array_agg(t.queued_at) as due_at,
            array_agg(pgflowq.task_body(m.run_id, m.step_id, m.task_index)) as bodies
        from unnest(missing) m, lateral (
            select queue_name, lane, queued_at from pgflowq.run_tasks
            where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
                and not spared
            offset 0
        ) t
        group by t.queue_name
    loop
        message_ids := pgflowq.send_messages(
            batch.queue_name, batch.bodies, batch.lanes, batch.due_at
        );
        update pgflowq.run_tasks t
        set status = 'queued', token = null, started_at = null, message_id = sent.message_id
        from (select unnest(batch.tasks) as task, unnest(message_ids) as message_id) sent
        where t.run_id = any (array[(sent.task).run_id]) and t.step_id = (sent.task).step_id
            and t.task_index = (sent.task).task_index;
    end loop;

    -- A handler that was left running when its run stopped must not start again.
    perform pgflowq.apply_reports(array_agg(
        (m.run_id, m.step_id, m.task_index, t.token, 'released', null, null, null, null, false, null, null)
        ::pgflowq.report
    ))
    from unnest(missing) m, lateral (
        select token from pgflowq.run_tasks
        where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index and spared
        offset 0
    ) t
    having count(*) > 0;
    return cardinality(missing);
end
$$;
