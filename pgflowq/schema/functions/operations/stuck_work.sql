-- What `doctor` looks for.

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

-- Counts the waiting tasks that no serving worker would claim, by step, pinned commit and environment.
-- A paused queue shows no such tasks. `has_worker` says whether the queue has any worker, and
-- `serves_environment` whether one of those takes the runs of that environment.
create or replace function pgflowq.unserved_tasks()
returns table (
    queue text, flow_name text, step_name text, version_id integer, pinned_commit text,
    environment text, has_worker boolean, serves_environment boolean, tasks bigint, is_due boolean
)
language plpgsql security definer as $$
declare
    serving pgflowq.serving_workers[];
    stuck record;
begin
    for queue in
        select q.queue_name from pgflowq.queues q
        where q.face = 'flows' and to_regclass(pgflowq.queue_table(q.queue_name)) is not null
        order by q.queue_name
    loop
        serving := array(select w from pgflowq.serving_workers w where queue = any (w.queues));
        has_worker := cardinality(serving) > 0;
        for stuck in
            with worker as materialized (
                select w.git_commit, w.pinned_only, w.environment,
                    (select jsonb_object_agg(id, true) from unnest(w.step_ids) id) as steps
                from unnest(serving) w
            )
            select l.step_id, l.commit, l.environment, array_agg(l.lane) as lanes,
                min(l.due_at) <= now() as is_due
            from (
                select lane, due_at, nullif(split_part(lane, ':', 4), '') as commit,
                    pgflowq.attribute_of_lane(lane, 'environment') as environment,
                    pgflowq.step_of_lane(lane) as step_id
                from pgflowq.waiting_lanes(queue)
            ) l
            where l.step_id is not null and not exists (
                select from worker w
                where pgflowq.can_serve_lane(l.lane, w.steps, w.git_commit, w.pinned_only, w.environment)
            )
            group by 1, 2, 3
            order by 1, 2, 3
        loop
            execute format(
                $count$
                select count(*) from %s
                where headers -> 'leased' is null
                    and split_part(headers ->> 'lane', E'\t', -1) = any ($1)
                $count$,
                pgflowq.queue_table(queue)
            ) into tasks using stuck.lanes;
            return query
            select queue, d.flow_name, d.step_name, d.version_id, stuck.commit, stuck.environment, has_worker,
                exists (select from unnest(serving) w where (w.environment <> stuck.environment) is not true),
                tasks, stuck.is_due
            from pgflowq.steps d where d.step_id = stuck.step_id and tasks > 0;
        end loop;
    end loop;
end
$$;

-- Finds up to `most` keys of `ordered_by` whose first run is stuck while others wait behind it. That run:
--
--   * is not due again for longer than `patience`, because of a retry, a snooze or a sleep, or
--   * has waited at one step for that long, for a signal or through retries and snoozes, or
--   * has been running one step for longer than `slow_after`.
--
-- A run that waits for a worker, a queue or a limit is not stuck, since any other would wait as well.
-- Only the oldest 1,000 first runs are checked, and the runs behind each are counted up to 10,000.
create or replace function pgflowq.held_up_keys(patience interval, slow_after interval, most integer)
returns table (flow_name text, key text, run_id uuid, runs_behind bigint, reason text)
language plpgsql security definer as $$
declare
    first_run pgflowq.keyed_runs;
    task record;
    since timestamptz;
    sent_at timestamptz;
    wait record;
    due_at timestamptz;
    causes text[];
begin
    for first_run in
        select * from pgflowq.keyed_runs k
        where k.place = 0
            and exists (select from pgflowq.keyed_runs where lane = k.lane and place > 0 offset 0)
        order by k.run_id limit 1000
    loop
        run_id := first_run.run_id;
        -- The run's own start says nothing, since it may have spent that time waiting for its turn.
        select min(s.started_at) into since from pgflowq.run_steps s
        where s.run_id = first_run.run_id and s.status = 'started'
            and (select queue_name from pgflowq.steps where step_id = s.step_id) is null;
        select t.step_id, t.queue_name, t.message_id into task from pgflowq.unfinished_tasks t
        where t.run_id = first_run.run_id and t.queue_name is not null limit 1;
        due_at := null;
        if found and to_regclass(pgflowq.queue_table(task.queue_name)) is not null then
            execute format(
                $message$
                select enqueued_at, case when headers -> 'leased' is null then vt end
                from %s where msg_id = $1
                $message$,
                pgflowq.queue_table(task.queue_name)
            ) into sent_at, due_at using task.message_id;
            -- This spares the closer look in a queue that is merely behind.
            continue when since is null and due_at <= now();
            select * into wait from pgflowq.open_waits(first_run.run_id, task.step_id, 1);
            if wait.kind in ('signal', 'runs') then
                -- Either may end at any moment, however far off the task's message is due.
                due_at := null;
            end if;
            -- The message is as old as the handler's first pass, however much it has done since.
            since := least(since, coalesce(wait.started_at, sent_at));
        end if;
        continue when (since < now() - patience or due_at > now() + patience) is not true;

        select array_agg(w.cause) filter (where w.cause <> 'runs'), string_agg(w.reason, ' ')
        into causes, reason from pgflowq.why_waiting(first_run.run_id) w;
        continue when not coalesce(causes && '{time, signal}', since < now() - slow_after);

        select r.flow_name, pgflowq.key_of(d.run_keys -> 'ordered_by', r.key_fields) into flow_name, key
        from pgflowq.runs r,
            lateral (select run_keys from pgflowq.steps where version_id = r.version_id limit 1) d
        where r.run_id = first_run.run_id;
        select count(*) into runs_behind
        from (select from pgflowq.keyed_runs where lane = first_run.lane and place > 0 limit 10000) behind;
        return next;
        most := most - 1;
        exit when most <= 0;
    end loop;
end
$$;
