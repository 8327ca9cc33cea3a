-- A handler's sleeps and waits for signals, from their start to their end.

-- Starts what handlers have stopped to wait for. Their tasks are back in their queues, not due for a
-- century, and the caller holds their runs' locks. So does whoever sends a signal or ends a child run,
-- which is why neither can be missed.
--
-- A report's output is an array of calls. Each has a `name` and a `kind`, which is `runs` with what
-- create_child_runs needs, or that of another wait with `seconds` or `until`. The kind `dropped` names a wait
-- that the handler has given up, such as the loser of a race.
create or replace function pgflowq.start_checkpoints(reports pgflowq.report[])
returns void
language plpgsql as $$
declare
    call record;
    checkpoint pgflowq.checkpoints;
    tasks pgflowq.task_ref[];
    due_at timestamptz[];
    ready pgflowq.step_ref[] := '{}';
    children pgflowq.run_stop[];
    awaiting_signals uuid[];
begin
    with dropped as (
        update pgflowq.checkpoints c set status = 'cancelled', finished_at = clock_timestamp()
        where c.status = 'started' and c.ctid = any (array(
            select stored.ctid
            from unnest(reports) r, jsonb_to_recordset(r.output) as called (name text, kind text), lateral (
                select ctid from pgflowq.checkpoints
                where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                    and name = called.name collate "C"
                offset 0
            ) stored
            where called.kind = 'dropped'
        ))
        returning c.child_run_ids
    )
    select array_agg((child, 'cancelled', null, null, null)::pgflowq.run_stop) into children
    from dropped, unnest(child_run_ids) child;
    if children is not null then
        perform pgflowq.stop_runs(children);
    end if;

    for call in
        select r.run_id, r.step_id, r.task_index, c.*
        from unnest(reports) r, jsonb_to_recordset(r.output) as c (
            name text, kind text, inside text[], seconds float8, until timestamptz,
            is_many boolean, version_id integer, levels integer, inputs jsonb
        )
        where c.kind <> 'dropped'
    loop
        insert into pgflowq.checkpoints as c (run_id, step_id, task_index, name, kind, inside, is_many, status, due_at)
        values (
            call.run_id, call.step_id, call.task_index, call.name, call.kind, call.inside, call.is_many, 'started',
            coalesce(call.until, clock_timestamp() + call.seconds * interval '1s')
        )
        -- After a retry, a sleep ends when it would have, and a timeout is counted anew.
        on conflict (run_id, step_id, task_index, name) do update
        set status = 'started', finished_at = null, ended_event = null, value = null,
            due_at = case c.kind when 'sleep' then c.due_at else excluded.due_at end
        where c.status = 'cancelled'
        returning * into checkpoint;
        continue when not found;

        if checkpoint.kind = 'signal' then
            perform pgflowq.deliver_signal(checkpoint.run_id, checkpoint.name, checkpoint);
            awaiting_signals := awaiting_signals || checkpoint.run_id;
        elsif checkpoint.child_run_ids is not null then
            perform pgflowq.resume_child_runs(checkpoint);
        elsif checkpoint.kind = 'runs' then
            ready := ready || pgflowq.create_child_runs(checkpoint, call.version_id, call.levels, call.inputs);
        end if;
    end loop;
    if awaiting_signals is not null then
        perform pgflowq.outdate_snapshots(awaiting_signals);
    end if;
    perform pgflowq.advance_runs(ready => ready);

    select array_agg((r.run_id, r.step_id, r.task_index)::pgflowq.task_ref), array_agg(first_end.due_at)
    into tasks, due_at
    from unnest(reports) r, lateral (
        select min(case when c.status <> 'started' or c.due_at < now() then now() else c.due_at end) as due_at
        from jsonb_to_recordset(r.output) as called (name text, kind text), lateral (
            select * from pgflowq.checkpoints
            where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                and name = called.name collate "C"
            offset 0
        ) c
        where called.kind <> 'dropped'
    ) first_end
    where first_end.due_at is not null;
    perform pgflowq.wake_tasks(tasks, due_at);
    perform pgflowq.notify_at_commit('pgflowq_steps');
end
$$;

-- Ends a wait while its handler runs, because its signal has come or else its time is up. One that has ended
-- already stays as it is. It returns the wait's row, or null if another transaction has that locked.
create or replace function pgflowq.end_wait(wait pgflowq.handler_write)
returns pgflowq.checkpoints
language plpgsql as $$
declare
    place constant bigint := nextval('pgflowq.event_ids');
    sent constant jsonb := (
        select payload from pgflowq.checkpoint_signals
        where run_id = wait.run_id and name = wait.name collate "C" and wait.kind = 'signal'
    );
    ended pgflowq.checkpoints;
begin
    select * into ended from pgflowq.checkpoints
    where run_id = wait.run_id and step_id = wait.step_id and task_index = wait.task_index
        and name = wait.name collate "C"
    for update skip locked;
    if not found and exists (
        select from pgflowq.checkpoints
        where run_id = wait.run_id and step_id = wait.step_id and task_index = wait.task_index
            and name = wait.name collate "C"
    ) then
        return null;
    elsif ended.status in ('completed', 'failed') then
        update pgflowq.checkpoints set ended_event = coalesce(ended_event, place)
        where run_id = wait.run_id and step_id = wait.step_id and task_index = wait.task_index
            and name = wait.name collate "C"
        returning * into ended;
        return ended;
    end if;

    -- The waits of one batch start at one time, or last_waits would take the later to rest on the earlier.
    insert into pgflowq.checkpoints (
        run_id, step_id, task_index, name, kind, inside, status, value, event_id, ended_event, started_at, finished_at
    )
    values (
        wait.run_id, wait.step_id, wait.task_index, wait.name, wait.kind, wait.inside,
        case when wait.kind = 'sleep' or sent is not null then 'completed' else 'failed' end, sent,
        place, place, now(), clock_timestamp()
    )
    on conflict (run_id, step_id, task_index, name) do update
    set status = excluded.status, value = excluded.value, ended_event = place, finished_at = excluded.finished_at
    returning * into ended;
    return ended;
end
$$;

-- Makes waiting tasks due at the given times, or else now. The caller holds their runs' locks.
-- A task that is running is left alone: if it stops to wait, its report finds what has ended.
create or replace function pgflowq.wake_tasks(tasks pgflowq.task_ref[], due_at timestamptz[] default null)
returns void
language plpgsql as $$
declare
    batch record;
begin
    for batch in
        with woken as (
            update pgflowq.run_tasks t set queued_at = coalesce(w.due_at, now())
            from (select unnest(tasks), unnest(due_at)) as w (task, due_at)
            where t.run_id = any (array[(w.task).run_id]) and t.step_id = (w.task).step_id
                and t.task_index = (w.task).task_index
                and t.status = 'queued' and t.queued_at > coalesce(w.due_at, now())
            returning t.*
        )
        select queue_name, array_agg(message_id) as message_ids, array_agg(queued_at) as due_at,
            array_agg(lane) as lanes
        from woken group by queue_name
    loop
        perform pgflowq.release_messages(batch.queue_name, batch.message_ids, null, batch.due_at, batch.lanes);
    end loop;
end
$$;

-- `signal` for a name that is no step's. The caller holds the run's lock. Returns null if no handler of the
-- run can be waiting for it, now or later.
create or replace function pgflowq.signal_handlers(run pgflowq.runs, signal_name text, payload jsonb)
returns boolean
language plpgsql as $$
declare
    waits record;
begin
    select count(*), bool_or(status = 'started') as is_awaited,
        -- Other items of a map may yet come to wait.
        bool_or(status = 'failed' and (select kind from pgflowq.steps where step_id = c.step_id) <> 'map')
            as has_timed_out
    into waits
    from pgflowq.checkpoints c where run_id = run.run_id and name = signal_name and kind = 'signal';

    if waits.count = 0 and (
        length(signal_name) not between 1 and 200
        or exists (select from pgflowq.steps where version_id = run.version_id and step_name = signal_name)
        -- The code of a later version may serve the run.
        or not exists (
            select from pgflowq.flow_versions
            where flow_name = run.flow_name and version_id >= run.version_id
                and graph @? '$.steps[*].takes_context'
        )
    ) then
        return null;
    elsif waits.is_awaited is not true and (waits.has_timed_out or run.status <> 'started') then
        return false;
    end if;

    insert into pgflowq.checkpoint_signals values (run.run_id, signal_name, payload) on conflict do nothing;
    if not found then
        return false;
    end if;
    perform pgflowq.outdate_snapshots(array[run.run_id]);
    perform pgflowq.wake_tasks(pgflowq.deliver_signal(run.run_id, signal_name));
    return true;
end
$$;

-- Answers the `ctx.wait_for` of one item of a map, where `signal` would answer every item. Nothing is kept
-- for the others. Returns false if the item is not waiting for that name.
create or replace function pgflowq.signal_item(run uuid, step text, item integer, signal_name text, payload jsonb)
returns boolean
language plpgsql security definer as $$
declare
    locked constant pgflowq.runs := pgflowq.locked_run(run);
    map constant integer := (
        select step_id from pgflowq.steps where version_id = locked.version_id and step_name = step
    );
begin
    perform pgflowq.check_payload(payload, 'The signal');
    update pgflowq.checkpoints set status = 'completed', finished_at = clock_timestamp(), value = payload
    where run_id = run and step_id = map and task_index = item and name = signal_name
        and kind = 'signal' and status = 'started';
    if not found then
        return false;
    end if;
    perform pgflowq.wake_tasks(array[(run, map, item)::pgflowq.task_ref]);
    return true;
end
$$;

-- Gives a run's signal, if it has been sent, to one checkpoint or else to all that wait for it.
-- Returns their tasks, for the caller to wake.
create or replace function pgflowq.deliver_signal(
    run uuid, signal_name text, only_to pgflowq.checkpoints default null, out tasks pgflowq.task_ref[]
)
language plpgsql as $$
declare
    sent constant jsonb := (
        select payload from pgflowq.checkpoint_signals where run_id = run and name = signal_name
    );
begin
    if sent is null then
        return;
    end if;
    tasks := array[(run, only_to.step_id, only_to.task_index)::pgflowq.task_ref];
    if only_to.name is null then
        tasks := array(
            select (run_id, step_id, task_index)::pgflowq.task_ref from pgflowq.checkpoints
            where run_id = run and name = signal_name and kind = 'signal' and status = 'started'
        );
    end if;
    update pgflowq.checkpoints c set status = 'completed', finished_at = clock_timestamp(), value = sent
    from unnest(tasks) t
    where c.run_id = any (array[t.run_id]) and c.step_id = t.step_id and c.task_index = t.task_index
        and c.name = signal_name and c.status = 'started';
end
$$;

-- Which of the signals that running handlers wait for have been sent, the earliest first. `tasks` is a JSON
-- array of pgflowq.handler_write, in which each `value` is an array of names.
create or replace function pgflowq.sent_signals(tasks json)
returns table (request integer, name text)
language plpgsql stable security definer as $$
#variable_conflict use_column
begin
    return query
    select t.request, awaited
    from json_populate_recordset(null::pgflowq.handler_write, tasks) t,
        json_array_elements_text(t.value) awaited,
        lateral (
            select sent_at from pgflowq.checkpoint_signals
            where run_id = t.run_id and name = awaited collate "C" offset 0
        ) s
    order by s.sent_at;
end
$$;

-- Cancels what those of the reported tasks that have ended were still waiting for, as when one call in a
-- `gather` has raised. Its child runs would otherwise outlive a run that can no longer be cancelled.
create or replace function pgflowq.abandon_waits(reports pgflowq.report[])
returns void
language plpgsql as $$
declare
    children pgflowq.run_stop[];
begin
    -- Most runs have no wait, and pay one probe for each batch.
    if not exists (
        select from (select distinct run_id from unnest(reports) where outcome <> 'waiting') r
        where exists (select from pgflowq.checkpoints where run_id = r.run_id and kind <> 'value' offset 0)
    ) then
        return;
    end if;

    with cancelled as (
        update pgflowq.checkpoints c set status = 'cancelled', finished_at = clock_timestamp()
        from (
            select run_id, step_id, task_index from unnest(reports) r
            where not exists (
                select from pgflowq.run_tasks
                where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                    and finished_at is null
                offset 0
            )
            offset 0
        ) ended
        where c.run_id = any (array[ended.run_id]) and c.step_id = ended.step_id
            and c.task_index = ended.task_index and c.status = 'started'
        returning c.child_run_ids
    )
    select array_agg((child, 'cancelled', null, null, null)::pgflowq.run_stop) into children
    from cancelled, unnest(child_run_ids) child;
    if children is not null then
        perform pgflowq.stop_runs(children);
    end if;
end
$$;

-- Cancels what the tasks of these steps wait for. Returns their child runs, for the caller to stop.
create or replace function pgflowq.cancel_checkpoints(steps pgflowq.step_ref[], out children pgflowq.run_stop[])
language plpgsql as $$
begin
    with cancelled as (
        update pgflowq.checkpoints c set status = 'cancelled', finished_at = clock_timestamp()
        from (select run_id, array_agg(step_id) as step_ids from unnest(steps) group by run_id) s
        where c.run_id = any (array[s.run_id]) and c.kind <> 'value' and c.status = 'started'
            and array_position(s.step_ids, c.step_id) is not null
        returning c.child_run_ids
    )
    select array_agg((child, 'cancelled', null, null, null)::pgflowq.run_stop) into children
    from cancelled, unnest(child_run_ids) child;
end
$$;

-- The waits that have ended in the unfinished tasks of these steps, and after which those tasks stored
-- nothing. A retry may take them back, since no later checkpoint rests on how they ended.
create or replace function pgflowq.last_waits(steps pgflowq.step_ref[])
returns setof pgflowq.checkpoints
language plpgsql stable as $$
begin
    return query
    select whole.* from (select distinct run_id, step_id from unnest(steps)) s,
        lateral (
            select task_index, name, kind, status, finished_at,
                max(started_at) over (
                    partition by task_index order by event_id desc
                    rows between unbounded preceding and 1 preceding
                ) as went_on_at
            from pgflowq.checkpoints where run_id = s.run_id and step_id = s.step_id
        ) c,
        lateral (
            select * from pgflowq.checkpoints
            where run_id = s.run_id and step_id = s.step_id and task_index = c.task_index and name = c.name
            offset 0
        ) whole
    where c.kind <> 'value' and c.status in ('completed', 'failed')
        and (c.went_on_at > c.finished_at) is not true
        and not exists (
            select from pgflowq.run_tasks
            where run_id = s.run_id and step_id = s.step_id and task_index = c.task_index and status = 'completed'
            offset 0
        );
end
$$;

-- Has the next pass of each checkpoint's task start it again.
create or replace function pgflowq.reopen_checkpoints(reopened pgflowq.checkpoints[])
returns void
language plpgsql as $$
begin
    update pgflowq.checkpoints c set status = 'cancelled'
    from unnest(reopened) r
    where c.run_id = any (array[r.run_id]) and c.step_id = r.step_id and c.task_index = r.task_index
        and c.name = r.name;
end
$$;
