-- Creating tasks, and the payloads that travel with them.

-- Creates tasks and sends their messages, or creates their subflows. Returns the first steps of
-- those subflows, for the caller to start.
create or replace function pgflowq.create_tasks(tasks pgflowq.new_task[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    batch record;
    message_ids bigint[];
    ready pgflowq.step_ref[];
begin
    for batch in
        select d.queue_name, array_agg(t) as tasks,
            array_agg(pgflowq.task_body(t.run_id, t.step_id, t.task_index)) as bodies,
            array_agg(pgflowq.lane_with_keys(
                pgflowq.task_lane(r.priority, t.step_id, t.map_width, r.pinned_commit, r.environment),
                d.lane_keys, r.key_fields, case when d.batch_size is null then t.input end
            )) as lanes,
            array_agg(
                greatest(case when d.kind <> 'failure' then r.not_before end, clock_timestamp())
                + coalesce(d.start_delay, 0) * interval '1s'
            ) as due_at
        from unnest(tasks) t,
            lateral (
                select queue_name, kind, start_delay, lane_keys, batch_size
                from pgflowq.steps where step_id = t.step_id offset 0
            ) d,
            lateral (
                select priority, pinned_commit, environment, not_before, key_fields
                from pgflowq.runs where run_id = t.run_id offset 0
            ) r
        -- A wide map goes in pieces, or the server would hold all its messages many times over.
        group by d.queue_name, case when d.queue_name is not null then t.task_index / 10000 end
        order by d.queue_name, case when d.queue_name is not null then t.task_index / 10000 end
    loop
        if batch.queue_name is null then
            ready := pgflowq.create_subflows(batch.tasks);
            continue;
        end if;
        message_ids := pgflowq.send_messages(
            batch.queue_name, batch.bodies, batch.lanes, batch.due_at
        );
        insert into pgflowq.run_tasks
            (run_id, step_id, task_index, input, queue_name, message_id, lane, queued_at)
        select (t).run_id, (t).step_id, (t).task_index, (t).input,
            batch.queue_name, message_id, lane, due_at
        from (
            select unnest(batch.tasks), unnest(message_ids), unnest(batch.lanes), unnest(batch.due_at)
        ) as sent (t, message_id, lane, due_at);
    end loop;
    return ready;
end
$$;

-- Creates tasks that are runs of another flow. They have no message and hold no worker.
-- Returns the first steps of the new runs.
create or replace function pgflowq.create_subflows(tasks pgflowq.new_task[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    children pgflowq.new_run[];
    of_one_version pgflowq.new_run[];
    ready pgflowq.step_ref[] := '{}';
begin
    with created as (
        insert into pgflowq.run_tasks (
            run_id, step_id, task_index, input, status, token, started_at, child_run_id
        )
        select t.run_id, t.step_id, t.task_index, t.input,
            'started', nextval('pgflowq.claim_tokens'), clock_timestamp(), pgflowq.new_run_id()
        from unnest(tasks) t
        -- A retry has left the task in place, to resume its run.
        on conflict do nothing
        returning *
    )
    select array_agg(pgflowq.child_of(
        r.run, t.step_id, t.task_index, null, t.child_run_id, d.child_version_id,
        coalesce(t.input, pgflowq.step_source(t.run_id, d.source_step_id)),
        greatest((r.run).not_before, clock_timestamp()) + coalesce(d.start_delay, 0) * interval '1s'
    ))
    into children
    from created t,
        lateral (select * from pgflowq.steps where step_id = t.step_id offset 0) d,
        lateral (select run from pgflowq.runs run where run_id = t.run_id offset 0) r;

    for of_one_version in select array_agg(c) from unnest(children) c group by c.version_id loop
        ready := ready || pgflowq.insert_children(of_one_version);
    end loop;
    return ready;
end
$$;

-- A payload that was too large to come with the claim, or that a map's tasks share: the task's
-- `item`, the run's `input`, or the `outputs` of the named steps. Null if it no longer exists.
create or replace function pgflowq.task_payload(
    run uuid, step integer, task integer, part text, step_names text[]
)
returns text
language plpgsql stable security definer as $$
begin
    if part = 'item' then
        return (
            select input::text from pgflowq.run_tasks
            where run_id = run and step_id = step and task_index = task
        );
    elsif part = 'input' then
        return pgflowq.step_source(run, null)::text;
    end if;
    -- Joined as text, since several outputs together may be more than jsonb can hold.
    return (
        select '{' || coalesce(string_agg(format('"%s":%s', step_name, output), ','), '') || '}'
        from pgflowq.steps d, lateral (
            select output from pgflowq.run_steps
            where run_id = run and step_id = d.step_id and status = 'completed' offset 0
        ) s
        where d.version_id = (select version_id from pgflowq.steps where step_id = step)
            and step_name = any (step_names)
    );
end
$$;

-- A payload as text, if it is small enough to travel with a claim. Otherwise null.
create or replace function pgflowq.small_text(payload jsonb)
returns text
language sql stable
return case when pg_column_size(payload) <= 2048 then payload::text end;

-- The outputs of a run's completed steps as a JSON object by name, or null if any is not small.
-- It returns a table of one row, because only then is it inlined in its caller's plan.
create or replace function pgflowq.small_text_of_outputs(run uuid, step_ids integer[])
returns table (outputs text)
language sql stable
begin atomic
    select case when count(*) = count(output)
        then '{' || coalesce(string_agg('"' || step_name || '":' || output, ','), '') || '}'
    end
    from (
        select (select step_name from pgflowq.steps where step_id = s.step_id),
            pgflowq.small_text(output) as output
        from pgflowq.run_steps s
        where run_id = run and step_id = any (step_ids) and status = 'completed'
        offset 0
    ) completed;
end;

-- What a handler's context says of its run, as JSON. Null for a run of which there is nothing to say.
create or replace function pgflowq.run_details(
    environment text, scheduled_for timestamptz, trace_context jsonb, status text,
    failed_step text, error text, traceback text
)
returns text
language sql stable
return case when num_nonnulls(environment, scheduled_for, trace_context) > 0 or status <> 'started'
    then jsonb_build_object(
        'environment', environment, 'scheduled_for', scheduled_for, 'trace_context', trace_context,
        'status', status, 'failed_step', failed_step, 'error', error, 'traceback', traceback
    )::text
end;

-- Adds to a task's `details` what earlier tries have left: when its run was last retried, which tells a worker
-- that the payloads it remembers are outdated, and how many of its attempts do not count.
create or replace function pgflowq.with_retry_details(details text, retried_at timestamptz, forgiven_attempts integer)
returns text
language sql stable
return case when retried_at is null and forgiven_attempts = 0 then details else (
    coalesce(details::jsonb, '{}')
        || jsonb_build_object('retried_at', extract(epoch from retried_at), 'forgiven_attempts', forgiven_attempts)
)::text end;

-- Adds to the `details` of claimed tasks the `key` by which each took its turn, the `limits` that it was
-- charged to, each with its key, and a `refusal` for one whose cost can never fit.
-- A claim cannot end a task, so its worker reports that as a failure.
create or replace function pgflowq.with_key_details(
    claimed pgflowq.claim_row[], candidates pgflowq.candidate[], charges pgflowq.charge[]
)
returns pgflowq.claim_row[]
language plpgsql immutable as $$
declare
    keys constant jsonb := (
        select jsonb_object_agg(message_id, split_part(lane, E'\t', -2)) from unnest(candidates)
    );
    refusals constant jsonb := (
        select jsonb_object_agg(message_id, refusal) from unnest(charges) where refusal is not null
    );
    limits constant jsonb := (
        select jsonb_object_agg(message_id, charged) from (
            select message_id, jsonb_object_agg(limit_name, key) as charged from unnest(charges) group by 1
        ) of_task
    );
    task pgflowq.claim_row;
    detailed pgflowq.claim_row[] := '{}';
begin
    foreach task in array claimed loop
        task.details := coalesce(task.details::jsonb, '{}') || jsonb_build_object(
            'key', keys -> task.message_id::text, 'limits', limits -> task.message_id::text,
            'refusal', refusals -> task.message_id::text
        );
        detailed := array_append(detailed, task);
    end loop;
    return detailed;
end
$$;
