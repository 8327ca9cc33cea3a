-- Moving a run through its graph.

-- The engine's loop. It starts the steps that are ready and records those that have ended, which
-- makes others ready or ends them in turn, until only handlers can move the runs further.
-- Subflows begin and end within the same loop, so their depth takes no room on the server's stack.
-- `embedded` are completed tasks whose steps end with them. The caller holds the runs' locks.
create or replace function pgflowq.advance_runs(
    endings pgflowq.step_ending[] default '{}', ready pgflowq.step_ref[] default '{}',
    are_new boolean default false, embedded pgflowq.ended_claim[] default null
)
returns void
language plpgsql as $$
declare
    started record;
    ended pgflowq.ended_step[];
    ended_subflows uuid[];
begin
    loop
        while cardinality(ready) > 0 loop
            started := pgflowq.start_steps(ready);
            endings := endings || started.endings;
            ready := started.subflow_steps;
        end loop;
        exit when cardinality(endings) = 0 and embedded is null;
        if pg_column_size(endings) >= 65536 then
            endings := pgflowq.check_leaf_sizes(endings);
        end if;
        ended := pgflowq.end_steps(endings, embedded);
        embedded := null;
        ended_subflows := pgflowq.complete_runs(ended);
        select * into ready, endings from pgflowq.release_dependents(ended);
        if ended_subflows is not null then
            endings := endings || pgflowq.report_to_parents(ended_subflows);
        end if;
    end loop;
    -- Nobody can be following a run that has not been committed yet.
    if ended is not null and not are_new then
        perform pgflowq.notify_at_commit('pgflowq_steps');
    end if;
end
$$;

-- Starts steps whose dependencies are resolved, and returns the endings of those that need no
-- handler: not selected, their condition unmet, an empty map, a wait whose signal has come.
-- Also returns the first steps of the subflows that it has created.
create or replace function pgflowq.start_steps(
    ready pgflowq.step_ref[], out endings pgflowq.step_ending[], out subflow_steps pgflowq.step_ref[]
)
language plpgsql as $$
declare
    batch record;
    message_ids bigint[];
    tasks pgflowq.new_task[];
    maps pgflowq.step_ref[];
    waits pgflowq.step_ref[];
    split record;
begin
    endings := '{}';
    for batch in
        with screened as materialized (
            select r.run_id, r.step_id, d.kind,
                -- A plain step's task is embedded in it, if it is due at once.
                case when d.kind = 'single' and d.start_delay is null
                    and (run.not_before > clock_timestamp()) is not true then d.queue_name
                end as embedded_in_queue,
                pgflowq.lane_with_keys(
                    pgflowq.task_lane(run.priority, r.step_id, null, run.pinned_commit, run.environment),
                    d.lane_keys, run.key_fields
                ) as lane,
                case
                    when d.kind <> 'failure' and d.step_name <> all (run.selected_steps) then
                        pgflowq.ending_by_mode(r.run_id, r.step_id, 'skip', 'not_selected', null)
                    when (d.conditional).step_id is not null
                        and not pgflowq.condition_holds(r.run_id, d.conditional) then
                        pgflowq.ending_by_mode(
                            r.run_id, r.step_id, d.when_unmet, 'condition_unmet',
                            case d.when_unmet when 'fail' then 'its condition was not met' end
                        )
                end as ending
            from unnest(ready) r,
                lateral (
                    select kind, step_name, when_unmet, queue_name, start_delay, lane_keys,
                        case when coalesce(if_pattern, if_not_pattern) is not null then d end
                            as conditional
                    from pgflowq.steps d where step_id = r.step_id offset 0
                ) d,
                lateral (select * from pgflowq.runs where run_id = r.run_id offset 0) run
            where not exists (
                select from pgflowq.run_steps
                where run_id = r.run_id and step_id = r.step_id and status <> 'created' offset 0
            )
        )
        select (ending).status is not null as ends_now, kind, embedded_in_queue,
            array_agg((run_id, step_id)::pgflowq.step_ref) as steps, array_agg(ending) as endings,
            array_agg(pgflowq.task_body(run_id, step_id, 0)) as bodies, array_agg(lane) as lanes
        from screened
        group by 1, 2, 3
    loop
        if batch.ends_now then
            perform pgflowq.store_steps(batch.steps);
            endings := endings || batch.endings;
            continue;
        end if;

        message_ids := null;
        if batch.embedded_in_queue is not null then
            message_ids := pgflowq.send_messages(
                batch.embedded_in_queue, batch.bodies, batch.lanes, null
            );
        elsif batch.kind = 'map' then
            maps := batch.steps;
        elsif batch.kind = 'wait' then
            waits := batch.steps;
        else
            tasks := tasks || array(
                select (run_id, step_id, 0, null, null)::pgflowq.new_task from unnest(batch.steps)
            );
        end if;
        insert into pgflowq.run_steps
            (run_id, step_id, status, remaining_deps, started_at, started_event, message_id)
        select s.run_id, s.step_id, 'started', 0, clock_timestamp(), nextval('pgflowq.event_ids'),
            message_ids[s.ordinality]
        from unnest(batch.steps) with ordinality s
        on conflict on constraint run_steps_pkey do update
        set (status, remaining_deps, started_at, started_event, message_id)
            = ('started', 0, excluded.started_at, excluded.started_event, excluded.message_id);
    end loop;

    if waits is not null then
        endings := endings || pgflowq.start_waits(waits);
    end if;
    if maps is not null then
        split := pgflowq.split_maps(maps);
        tasks := tasks || split.tasks;
        endings := endings || split.endings;
    end if;
    if tasks is not null then
        subflow_steps := pgflowq.create_tasks(tasks);
    end if;
end
$$;

-- Records the endings of steps that are still open, and returns those steps. The tasks of a step
-- that did not complete are withdrawn, and a failed step stops its run.
create or replace function pgflowq.end_steps(
    endings pgflowq.step_ending[], embedded pgflowq.ended_claim[]
)
returns pgflowq.ended_step[]
language plpgsql as $$
declare
    ended pgflowq.ended_step[];
    joined pgflowq.step_ref[];
    skipped pgflowq.step_ref[];
    failed pgflowq.step_ref[];
    stops pgflowq.run_stop[];
begin
    with ending as materialized (
        select e.*, d.step_name, d.sole_dependents, d.shared_dependents,
            e.status = 'completed' and d.feeds_map and jsonb_typeof(e.output) <> 'array' as is_no_array
        from (
            select *, null::uuid as worker_id, null::timestamptz as claimed_at from unnest(endings)
            union all
            select run_id, step_id, 'completed', output, null, null, null, false, worker_id, claimed_at
            from unnest(embedded)
        ) e, lateral (
            select step_name, feeds_map, sole_dependents, shared_dependents
            from pgflowq.steps where step_id = e.step_id offset 0
        ) d
    ),
    recorded as (
        update pgflowq.run_steps s
        set status = case when e.is_no_array then 'failed' else e.status end,
            error = case
                when e.is_no_array then format(
                    'a map needs an array from it, and it returned %s', jsonb_typeof(e.output)
                )
                else e.error
            end,
            output = e.output, traceback = e.traceback,
            skip_reason = e.skip_reason, cascades = e.cascades, expires_at = null,
            worker_id = e.worker_id, claimed_at = e.claimed_at,
            finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
        from ending e
        where s.run_id = any (array[e.run_id]) and s.step_id = e.step_id and s.finished_at is null
        returning s.run_id, s.step_id, e.step_name, s.status, s.cascades, s.error, s.traceback,
            s.total_tasks is not null as is_map, e.sole_dependents, e.shared_dependents
    )
    select
        array_agg(
            (run_id, step_id, status, cascades, sole_dependents, shared_dependents)
            ::pgflowq.ended_step
        ),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where is_map and status = 'completed'),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where is_map and status = 'skipped'),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where is_map and status = 'failed'),
        array_agg((run_id, 'failed', step_name, error, traceback)::pgflowq.run_stop)
            filter (where status = 'failed')
    into ended, joined, skipped, failed, stops
    from recorded;

    if joined is not null then
        perform pgflowq.pack_items(joined);
    end if;
    if skipped is not null then
        perform pgflowq.withdraw_tasks(skipped, 'skipped');
    end if;
    if failed is not null then
        perform pgflowq.withdraw_tasks(failed, 'cancelled');
    end if;
    if stops is not null then
        perform pgflowq.stop_runs(stops);
    end if;
    return coalesce(ended, '{}');
end
$$;

-- What follows from ended steps: the dependents that are now ready, and those that a cascade skips.
create or replace function pgflowq.release_dependents(
    ended pgflowq.ended_step[], out ready pgflowq.step_ref[], out endings pgflowq.step_ending[]
)
language plpgsql as $$
declare
    has_joins boolean;
    has_cascades boolean;
begin
    endings := '{}';
    select bool_or(shared_dependents <> '{}'), bool_or(cascades),
        array(
            select (run_id, unnest(sole_dependents))::pgflowq.step_ref
            from unnest(ended) where status <> 'failed' and not cascades
        )
    into has_joins, has_cascades, ready
    from unnest(ended);

    if has_joins or has_cascades then
        perform pgflowq.store_steps(array(
            select distinct (run_id, dependent)::pgflowq.step_ref
            from unnest(ended),
                unnest(shared_dependents || case when cascades then sole_dependents end) dependent
        ));
    end if;

    if has_joins then
        with counted as (
            update pgflowq.run_steps s
            set remaining_deps = s.remaining_deps - edge.resolved
            from (
                select run_id, dependent, count(*) as resolved
                from unnest(ended), unnest(shared_dependents) dependent
                where status <> 'failed' and not cascades
                group by run_id, dependent
            ) edge
            where s.run_id = any (array[edge.run_id]) and s.step_id = edge.dependent
                and s.status = 'created'
            returning s.run_id, s.step_id, s.remaining_deps
        )
        select ready || array_agg((run_id, step_id)::pgflowq.step_ref) into ready
        from counted where remaining_deps = 0;
    end if;

    if has_cascades then
        endings := array(
            select pgflowq.ending_by_mode(e.run_id, dependent, 'skip-cascade', case
                when (select step_name from pgflowq.steps where step_id = dependent)
                    <> all ((select selected_steps from pgflowq.runs where run_id = e.run_id)::text[])
                then 'not_selected'
                else 'dependency_skipped'
            end, null)
            from unnest(ended) e, unnest(e.sole_dependents || e.shared_dependents) dependent
            where e.cascades
        );
    end if;
end
$$;

-- Completes the runs whose last steps have ended. Returns the runs that may be subflows which have
-- just ended: completed here, or stopped by a failed step.
--
-- A step that another waits for alone cannot be the last, so only the others are counted, and a
-- link of a chain does not write to its run. A run that has no count has a row for every step.
create or replace function pgflowq.complete_runs(ended pgflowq.ended_step[])
returns uuid[]
language plpgsql as $$
declare
    branch_ends pgflowq.step_ref[];
    completed uuid[];
    subflow_runs uuid[];
    with_retention uuid[];
    with_keys uuid[];
begin
    select array_agg((run_id, step_id)::pgflowq.step_ref) filter (where sole_dependents = '{}'),
        array_agg(run_id) filter (where status = 'failed')
    into branch_ends, subflow_runs
    from unnest(ended);
    if branch_ends is null then
        return subflow_runs;
    end if;

    with counted as (
        update pgflowq.runs r
        set (remaining_branches, status, finished_at, ended_event, output) = (
            select remaining, case remaining when 0 then 'completed' else 'started' end,
                case remaining when 0 then clock_timestamp() end,
                case remaining when 0 then nextval('pgflowq.event_ids') end,
                case remaining when 0 then (
                    select coalesce(jsonb_object_agg(d.step_name, s.output), '{}')
                    from pgflowq.steps d, lateral (
                        select output from pgflowq.run_steps
                        where run_id = r.run_id and step_id = d.step_id and status = 'completed'
                        offset 0
                    ) s
                    where d.version_id = r.version_id and d.is_leaf
                ) end
            from (
                select coalesce(r.remaining_branches - e.steps, (
                    select count(*) from pgflowq.run_steps s
                    where s.run_id = r.run_id and s.finished_at is null and (
                        select sole_dependents = '{}' from pgflowq.steps where step_id = s.step_id
                    )
                ))
                offset 0
            ) counting (remaining)
        )
        from (select run_id, count(step_id) as steps from unnest(branch_ends) group by run_id) e
        where r.run_id = any (array[e.run_id]) and r.finished_at is null
        returning r.run_id, r.remaining_branches, r.parent_run_id, r.retention,
            r.key_fields is not null as has_keys
    )
    select array_agg(run_id),
        subflow_runs || array_agg(run_id) filter (where parent_run_id is not null),
        array_agg(run_id) filter (where retention is not null), array_agg(run_id) filter (where has_keys)
    into completed, subflow_runs, with_retention, with_keys
    from counted where remaining_branches = 0;

    if with_keys is not null then
        perform pgflowq.release_keys(with_keys);
    end if;
    if with_retention is not null then
        perform pgflowq.schedule_deletions(with_retention);
    end if;
    if completed is not null then
        delete from pgflowq.run_index where run_id = any (completed);
        perform pgflowq.notify_at_commit('pgflowq_runs');
    end if;
    return subflow_runs;
end
$$;

-- Reports the end of subflows' runs as the outcome of the tasks that they belong to, and
-- returns the endings of the parents' steps that follow. A handler's child runs report to their
-- checkpoints instead.
create or replace function pgflowq.report_to_parents(run_ids uuid[])
returns pgflowq.step_ending[]
language plpgsql as $$
declare
    reports pgflowq.report[] := array(
        select (
            t.run_id, t.step_id, t.task_index, t.token,
            case r.status when 'completed' then 'completed' else 'fatal' end,
            r.output,
            case r.status
                when 'failed' then
                    format('subflow "%s" failed at "%s": %s', r.flow_name, r.failed_step, r.error)
                when 'cancelled' then format('subflow "%s" was cancelled', r.flow_name)
            end,
            r.traceback, null, false, null, null
        )::pgflowq.report
        from pgflowq.runs r, lateral (
            select * from pgflowq.run_tasks
            where run_id = r.parent_run_id and step_id = r.parent_step_id
                and task_index = r.parent_task_index and status = 'started' and child_run_id = r.run_id
            offset 0
        ) t
        where r.run_id = any (run_ids) and r.finished_at is not null
    );
begin
    perform pgflowq.report_to_checkpoints(run_ids);
    if cardinality(reports) = 0 then
        return '{}';
    end if;
    return (pgflowq.record_in_task_rows(reports)).endings;
end
$$;

-- Fails each leaf whose output would take its run's past the limit. Only outputs of 64 kB and more
-- are counted, since a flow's worth of smaller ones always fits.
create or replace function pgflowq.check_leaf_sizes(endings pgflowq.step_ending[])
returns pgflowq.step_ending[]
language plpgsql as $$
declare
    largest integer := (select max_joined_bytes from pgflowq.settings where only_row);
    ending pgflowq.step_ending;
    size bigint;
    others bigint;
begin
    for place in 1..cardinality(endings) loop
        ending := endings[place];
        size := pg_column_size(ending.output);
        continue when size is null or size < 65536;

        select coalesce(sum(output_bytes) filter (where step_id <> ending.step_id), 0) into others
        from pgflowq.run_steps s
        where run_id = ending.run_id and status in ('started', 'completed')
            and (select is_leaf from pgflowq.steps where step_id = s.step_id)
        having bool_or(step_id = ending.step_id);
        continue when not found;

        if others > 0 and others + size > largest then
            endings[place] := pgflowq.ending_by_mode(ending.run_id, ending.step_id, 'fail', null, format(
                'with its output, the run''s is larger than the limit (max_joined_bytes) of %s bytes',
                largest
            ));
        else
            update pgflowq.run_steps set output_bytes = size
            where run_id = ending.run_id and step_id = ending.step_id;
        end if;
    end loop;
    return endings;
end
$$;

create or replace function pgflowq.condition_holds(run uuid, step pgflowq.steps)
returns boolean
language plpgsql stable as $$
declare
    subject jsonb;
    -- Outputs can be large, and containment looks only at the keys that a pattern has.
    keys jsonb := coalesce(step.if_pattern, '{}') || coalesce(step.if_not_pattern, '{}');
begin
    if step.depends_on = '{}' then
        subject := pgflowq.step_source(run, null);
    else
        select coalesce(jsonb_object_agg(step_name, output), '{}') into subject
        from pgflowq.steps d, lateral (
            select output from pgflowq.run_steps
            where run_id = run and step_id = d.step_id and status = 'completed' offset 0
        ) s
        where d.step_id = any (step.depends_on) and keys ? step_name;
        if keys ? 'run' then
            subject := subject || jsonb_build_object('run', pgflowq.step_source(run, null));
        end if;
    end if;
    return coalesce(subject @> step.if_pattern, true)
        and not coalesce(subject @> step.if_not_pattern, false);
end
$$;

-- What `when_unmet` or `when_exhausted` makes of a step.
create or replace function pgflowq.ending_by_mode(
    run_id uuid, step_id integer, mode text, reason text, error text, traceback text default null
)
returns pgflowq.step_ending
language sql immutable as $$
    select run_id, step_id, case mode when 'fail' then 'failed' else 'skipped' end, null::jsonb,
        error, traceback, case when mode <> 'fail' then reason end, mode = 'skip-cascade'
$$;

-- What a map or a subflow reads: a step's output or else the run's input. Null if it was skipped.
create or replace function pgflowq.step_source(run uuid, source_step integer)
returns jsonb
language plpgsql stable as $$
begin
    if source_step is null then
        return (select input from pgflowq.runs where run_id = run);
    end if;
    return (select output from pgflowq.run_steps where run_id = run and step_id = source_step);
end
$$;
