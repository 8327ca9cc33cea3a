-- Cancelling, failing and expiring runs.

-- Cancels a run. Returns false, and changes nothing, if it had already ended.
create or replace function pgflowq.cancel_run(run_id uuid)
returns boolean
language plpgsql security definer as $$
begin
    if (pgflowq.locked_run(run_id)).status <> 'started' then
        return false;
    end if;
    perform pgflowq.stop_runs(array[(run_id, 'cancelled', null, null, null)::pgflowq.run_stop]);
    perform pgflowq.advance_runs(pgflowq.report_to_parents(array[run_id]));
    return true;
end
$$;

-- One batch of a bulk cancel: cancels those of these outermost runs that are going and not busy.
-- Any wait for a lock soon fails, so that the batch lets go of its runs.
create or replace function pgflowq.cancel_batch(run_ids uuid[], out changed integer, out busy uuid[])
language plpgsql security definer set lock_timeout = '200ms' as $$
declare
    locked uuid[];
begin
    select * into locked, busy from pgflowq.lock_for_bulk_action(run_ids, '{started}');
    perform pgflowq.stop_runs(array(
        select (unnest(locked), 'cancelled', null, null, null)::pgflowq.run_stop
    ));
    changed := cardinality(locked);
end
$$;

-- Fails or cancels runs, with everything unfinished in them. A finished run is left as it is.
-- If a subflow stops while its parent goes on, the caller must report it to that parent.
create or replace function pgflowq.stop_runs(stops pgflowq.run_stop[])
returns void
language plpgsql as $$
declare
    run_ids uuid[] := array(
        select run_id from pgflowq.runs
        where run_id = any (array(select run_id from unnest(stops))) and finished_at is null
    );
    steps pgflowq.step_ref[];
begin
    if cardinality(run_ids) = 0 then
        return;
    end if;
    steps := array(
        select (r.run_id, d.step_id)::pgflowq.step_ref
        from pgflowq.runs r, lateral (
            select step_id from pgflowq.steps
            where version_id = r.version_id and kind <> 'failure' offset 0
        ) d
        where r.run_id = any (run_ids)
    );
    perform pgflowq.separate_tasks(steps);
    perform pgflowq.store_steps(steps);
    perform pgflowq.withdraw_tasks(
        array(
            select (run_id, step_id)::pgflowq.step_ref from pgflowq.run_steps
            where run_id = any (run_ids) and status in ('started', 'failed')
        ),
        'cancelled'
    );
    perform pgflowq.cancel_idle_steps(run_ids);

    update pgflowq.runs r
    set status = s.status, failed_step = s.failed_step, error = s.error, traceback = s.traceback,
        finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
    from unnest(stops) s
    where r.run_id = any (array[s.run_id]) and r.finished_at is null;

    perform pgflowq.index_runs(run_ids);
    perform pgflowq.start_failure_steps(run_ids);
    perform pgflowq.release_keys(pgflowq.outermost_runs(run_ids));
    perform pgflowq.notify_at_commit('pgflowq_runs');
end
$$;

-- Ends the unfinished tasks of steps as `cancelled` or `skipped`, takes their messages out of
-- their queues and cancels their subflows and child runs. A cancel spares running uninterruptible
-- handlers.
create or replace function pgflowq.withdraw_tasks(steps pgflowq.step_ref[], new_status text)
returns void
language plpgsql as $$
declare
    children constant pgflowq.run_stop[] := pgflowq.cancel_checkpoints(steps);
    batch record;
begin
    if children is not null then
        perform pgflowq.stop_runs(children);
    end if;
    for batch in
        with step as materialized (
            select s.run_id, s.step_id,
                new_status = 'cancelled'
                    and not (select interruptible from pgflowq.steps where step_id = s.step_id)
                    as spares
            from unnest(steps) s
        ),
        withdrawn as (
            update pgflowq.run_tasks t
            set spared = s.spares and t.status = 'started',
                status = case when s.spares and t.status = 'started' then 'started' else new_status end,
                finished_at = case
                    when not (s.spares and t.status = 'started') then clock_timestamp()
                end
            from step s
            where t.run_id = any (array[s.run_id]) and t.step_id = s.step_id
                and t.status in ('queued', 'started')
            returning t.*
        )
        select queue_name, array_agg(message_id) as message_ids, count(token) > 0 as any_running,
            array_agg(run_id) as run_ids, array_agg(token) as tokens,
            array_agg(distinct lane) filter (where starts_with(lane, '~')) as keyed_lanes,
            array_agg((child_run_id, 'cancelled', null, null, null)::pgflowq.run_stop)
                filter (where child_run_id is not null) as subflows
        from withdrawn
        where not spared
        group by queue_name
    loop
        if batch.queue_name is null then
            perform pgflowq.stop_runs(batch.subflows);
            continue;
        end if;
        if batch.any_running then
            perform pgflowq.await_handlers(batch.queue_name, batch.run_ids, batch.tokens, batch.message_ids);
            perform pgflowq.notify_at_commit('pgflowq_withdrawn');
        end if;
        perform pgflowq.delete_messages(batch.queue_name, batch.message_ids);
        if batch.keyed_lanes is not null then
            -- A lane's turn may be years off. The next claim finds it empty, and forgets it.
            perform pgflowq.add_turns(batch.queue_name, batch.keyed_lanes);
        end if;
    end loop;
end
$$;

-- Cancels the open steps of stopped runs, except where a spared handler is still running.
create or replace function pgflowq.cancel_idle_steps(run_ids uuid[])
returns void
language plpgsql as $$
begin
    update pgflowq.run_steps s
    set status = 'cancelled', expires_at = null,
        finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
    where s.run_id = any (run_ids) and s.finished_at is null and not exists (
        select from pgflowq.run_tasks
        where run_id = s.run_id and step_id = s.step_id and status in ('queued', 'started')
        offset 0
    );
end
$$;

-- Starts the failure handlers of stopped runs, once no spared handler is left running. A run that was
-- stopped while it was pending keeps its place in its lane, and begin_flows calls this when its turn comes.
create or replace function pgflowq.start_failure_steps(run_ids uuid[])
returns void
language plpgsql as $$
declare
    ready pgflowq.step_ref[];
begin
    with created as (
        insert into pgflowq.run_steps (run_id, step_id, remaining_deps)
        select r.run_id, d.step_id, 0
        from pgflowq.runs r, lateral (
            select * from pgflowq.steps where version_id = r.version_id and kind = 'failure' offset 0
        ) d
        where r.run_id = any (run_ids) and not exists (
            select from pgflowq.run_tasks
            where run_id = r.run_id and status = 'started' and d.step_id <> step_id
            offset 0
        ) and not exists (
            select from pgflowq.keyed_runs where run_id = r.run_id and place > 0 and lane is not null offset 0
        )
        on conflict do nothing
        returning run_id, step_id
    )
    select array_agg((run_id, step_id)::pgflowq.step_ref) into ready from created;

    if ready is not null then
        perform pgflowq.advance_runs(ready => ready);
    end if;
    insert into pgflowq.stopped_runs_with_tasks
    select run_id, root_run_id from pgflowq.runs r
    where run_id = any (run_ids)
        and exists (select from pgflowq.run_tasks where run_id = r.run_id and finished_at is null offset 0)
    on conflict do nothing;
end
$$;

-- Takes runs off pgflowq.stopped_runs_with_tasks, up to a number, once their tasks have ended.
create or replace function pgflowq.forget_idle_stopped_runs(batch_size integer)
returns void
language plpgsql as $$
declare
    idle uuid[] := array(
        select run_id from pgflowq.stopped_runs_with_tasks r
        where not exists (
            select from pgflowq.run_tasks where run_id = r.run_id and finished_at is null offset 0
        )
        limit batch_size
    );
    busy uuid[] := pgflowq.busy_runs(idle);
begin
    -- The second look is under the runs' locks: one may have been retried and stopped again.
    delete from pgflowq.stopped_runs_with_tasks r
    where run_id = any (idle) and run_id <> all (busy) and not exists (
        select from pgflowq.run_tasks where run_id = r.run_id and finished_at is null offset 0
    );
end
$$;

-- Notes that the runs of these leased messages have begun, so that they cannot expire any more. Returns the
-- messages that may be claimed. The others go back, for expire_runs to withdraw. It never waits.
create or replace function pgflowq.begin_in_time(queue text, messages pgflowq.task_message[])
returns pgflowq.task_message[]
language plpgsql as $$
declare
    root_ids constant uuid[] := array(
        select (select coalesce(root_run_id, run_id) from pgflowq.runs where run_id = m.run_id)
        from unnest(messages) m
    );
    in_time pgflowq.task_message[];
    others pgflowq.task_message[];
begin
    delete from pgflowq.expiring_runs where run_id = any (array(
        select run_id from pgflowq.expiring_runs
        where run_id = any (root_ids) and expires_at > clock_timestamp()
        for update skip locked
    ));
    select coalesce(array_agg(message) filter (where e.run_id is null), '{}'),
        array_agg(message) filter (where e.run_id is not null)
    into in_time, others
    from (select unnest(messages), unnest(root_ids)) as pair (message, root_id)
        left join lateral (select run_id from pgflowq.expiring_runs where run_id = root_id offset 0) e on true;
    if others is not null then
        perform pgflowq.return_messages(queue, others);
    end if;
    return in_time;
end
$$;

-- Cancels a batch of the runs that have not begun in time, and returns how many. It waits for no run.
--
-- A claim calls it before it leases anything, so that expired tasks do not stand in the way of others.
create or replace function pgflowq.expire_runs()
returns integer
language plpgsql security definer as $$
declare
    stops pgflowq.run_stop[];
begin
    if not exists (select from pgflowq.expiring_runs where expires_at <= now()) then
        return 0;
    end if;
    with expired as (
        delete from pgflowq.expiring_runs where run_id = any (array(
            select run_id from pgflowq.expiring_runs e
            where expires_at <= now()
                and exists (select from pgflowq.runs where run_id = e.run_id for no key update skip locked)
            order by expires_at limit 500
            for update skip locked
        ))
        returning *
    )
    select array_agg((run_id, 'cancelled', null, format(
        'it expired at %s UTC, before any worker had begun it',
        to_char(expires_at at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS')
    ), null)::pgflowq.run_stop)
    into stops from expired;
    perform pgflowq.stop_runs(stops);
    return coalesce(cardinality(stops), 0);
end
$$;
