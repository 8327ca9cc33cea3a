-- Tasks whose worker or whose message has been lost.

-- Takes over the expired leases of queues, and returns the reports that settle their tasks. That
-- is left to another transaction, since this one has locked messages before runs. If it never
-- comes, the leases expire again. Also returns the queues that still have leases to watch,
-- and for each queue whose search was dear, the seconds for which to leave it alone.
create or replace function pgflowq.find_lost_tasks(
    queues text[], lease interval, own_environment text default null,
    out reports jsonb, out leased_queues text[], out pauses jsonb
)
language plpgsql security definer as $$
declare
    queue text;
    expires_at timestamptz;
    pause interval;
    lost jsonb;
    others pgflowq.task_message[];
begin
    reports := '[]';
    leased_queues := '{}';
    pauses := '{}';
    foreach queue in array queues loop
        select * into expires_at, pause from pgflowq.next_lease_expiry(queue);
        if pause is not null and (expires_at <= clock_timestamp()) is not true then
            pauses := pauses || jsonb_build_object(queue, extract(epoch from pause));
        end if;
        continue when expires_at is null;
        leased_queues := leased_queues || queue;
        continue when expires_at > clock_timestamp();

        select
            jsonb_agg(jsonb_build_object(
                'run_id', m.run_id, 'step_id', m.step_id, 'task_index', m.task_index,
                'token', t.token, 'outcome', 'lost', 'error', 'its worker was lost'
            )) filter (where t.token is not null),
            array_agg(m) filter (where t.token is null)
        into lost, others
        from unnest(pgflowq.read_task_messages(array(
            select e from pgflowq.lease_expired(queue, 5000, lease, own_environment) e
        ))) m left join lateral (
            select case when is_embedded then m.claim_token else token end as token
            from pgflowq.unfinished_tasks
            where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
                and queue_name = queue and message_id = m.message_id
            offset 0
        ) t on true;

        reports := reports || coalesce(lost, '[]');
        perform pgflowq.return_messages(queue, others);
    end loop;
end
$$;

-- Settles the reports of find_lost_tasks, and returns the tasks that this recovered, with what an
-- on_task_failure hook is told of each. Those of a run that stays locked are left out, and are
-- found again when their new lease ends.
create or replace function pgflowq.recover_lost_tasks(batch jsonb)
returns table (
    run_id text, step_id integer, task_index integer, token bigint, attempt integer,
    queue_name text, message_id bigint, details text, error text, is_last boolean
)
language plpgsql security definer as $$
declare
    locked uuid[] := pgflowq.try_lock_runs(array(
        select distinct (report ->> 'run_id')::uuid from jsonb_array_elements(batch) report
    ));
    reports jsonb := (
        select jsonb_agg(report) from jsonb_array_elements(batch) report
        where (report ->> 'run_id')::uuid = any (locked)
    );
    statuses jsonb;
begin
    if reports is null then
        return;
    end if;
    -- In a statement of its own, so that the next one sees what it has written.
    select jsonb_object_agg(s.token, s.status) into statuses from pgflowq.settle_tasks(reports) s;

    return query
    select lost.run_id::text, lost.step_id, lost.task_index, lost.token, t.attempts + 1,
        t.queue_name, t.message_id,
        pgflowq.with_retry_details(
            pgflowq.run_details(r.environment, r.scheduled_for, r.trace_context, r.status,
                r.failed_step, r.error, r.traceback),
            r.retried_at, t.forgiven_attempts
        ),
        coalesce(t.error, lost.error), statuses ->> lost.token::text <> 'queued'
    from jsonb_populate_recordset(null::pgflowq.report, reports) lost,
        lateral (
            select * from pgflowq.run_tasks own
            where own.run_id = lost.run_id and own.step_id = lost.step_id
                and own.task_index = lost.task_index
            offset 0
        ) t,
        lateral (select * from pgflowq.runs own where own.run_id = lost.run_id offset 0) r
    where statuses ? lost.token::text;
end
$$;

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

-- Those of the tasks that are unfinished and have no message. A queue that was dropped and made
-- again reuses its ids, so the message must also say that it is the task's.
create or replace function pgflowq.tasks_without_messages(tasks pgflowq.task_ref[])
returns pgflowq.task_ref[]
language plpgsql as $$
declare
    batch record;
    missing pgflowq.task_ref[] := '{}';
    missing_here pgflowq.task_ref[];
begin
    for batch in
        select t.queue_name, array_agg(r) as tasks, array_agg(t.message_id) as message_ids
        from unnest(tasks) r, lateral (
            select queue_name, message_id from pgflowq.unfinished_tasks
            where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                and queue_name is not null
            offset 0
        ) t
        group by t.queue_name
    loop
        perform pgflowq.ensure_queue(batch.queue_name, 'flows');
        execute format(
            $missing$
            select array_agg(task)
            from (select unnest($1) as task, unnest($2) as message_id) t
            where not exists (
                select from %s
                where msg_id = t.message_id and '{"task_index": 0}' || message = to_jsonb(t.task)
                offset 0
            )
            $missing$,
            pgflowq.queue_table(batch.queue_name)
        ) into missing_here using batch.tasks, batch.message_ids;
        missing := missing || missing_here;
    end loop;
    return missing;
end
$$;
