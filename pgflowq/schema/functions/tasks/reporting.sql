-- Recording what workers report of their tasks.

-- Records a batch of reports, across runs. Returns what became of the tasks that did not
-- complete, for the worker's log. A report with a stale token changes nothing.
create or replace function pgflowq.settle_tasks(batch jsonb)
returns table (token bigint, status text, retry_in double precision)
language plpgsql security definer as $$
declare
    reports pgflowq.report[];
    run_ids uuid[];
    permit_tokens bigint[];
    incomplete pgflowq.settled_task[];
begin
    select array_agg(r), array_agg(r.run_id), array_agg(r.token) filter (where r.held_slot)
    into reports, run_ids, permit_tokens
    from jsonb_populate_recordset(null::pgflowq.report, batch) r;

    perform pgflowq.lock_runs(run_ids);
    incomplete := pgflowq.apply_reports(reports);
    if permit_tokens is not null then
        perform pgflowq.free_permits(permit_tokens);
    end if;
    if incomplete is not null then
        return query
        select s.token, s.status, greatest(extract(epoch from s.due_at - now()), 0)::float8
        from unnest(incomplete) s;
    end if;
end
$$;

-- settle_tasks for a worker, which has other results to record if a lock is not soon given up.
-- The wait is long enough for workers that only take turns at one run.
create or replace function pgflowq.settle_promptly(batch jsonb)
returns table (token bigint, status text, retry_in double precision)
language plpgsql security definer set lock_timeout = '500ms' as $$
begin
    return query select * from pgflowq.settle_tasks(batch);
end
$$;

-- settle_tasks and then claim_tasks, in one transaction, for reports of completions. The claim
-- waits for no lock, so it cannot deadlock while the runs' locks are held. It soon gives up on
-- a run that is locked, since its worker claims nothing else meanwhile.
create or replace function pgflowq.settle_and_claim(
    batch jsonb, worker uuid, queues text[], budget_of_step jsonb, budgets integer[],
    lease interval, own_commit text default null, pinned_only boolean default false,
    bookmarks jsonb default null, own_environment text default null
)
returns setof pgflowq.claim_row
language plpgsql security definer set lock_timeout = '100ms' as $$
begin
    if jsonb_array_length(batch) = 1 and cardinality(queues) = 1 then
        return query select * from pgflowq.advance_chain(
            jsonb_populate_record(null::pgflowq.report, batch -> 0),
            worker, queues[1], budget_of_step, budgets, lease, bookmarks -> queues[1]
        );
        if found then
            return;
        end if;
    end if;
    perform pgflowq.settle_tasks(batch);
    return query select * from pgflowq.claim_tasks(
        worker, queues, budget_of_step, budgets, lease, own_commit, pinned_only, bookmarks, own_environment
    );
end
$$;

-- Records reports and advances their runs, whose locks the caller holds. Returns the tasks that
-- did not complete.
create or replace function pgflowq.apply_reports(reports pgflowq.report[])
returns pgflowq.settled_task[]
language plpgsql as $$
declare
    batch record;
    with_rows pgflowq.report[];
    embedded pgflowq.ended_claim[];
    recorded record;
    waiting pgflowq.report[];
    in_failure_handlers uuid[];
begin
    for batch in
        select d.queue_name, t.is_whole_run, array_agg(r) as reports,
            array_agg(t.message_id) as message_ids,
            array_agg(r.run_id) filter (where d.kind = 'failure') as in_failure_handlers,
            -- An output that may fail its step is no usual completion.
            r.outcome = 'completed' and coalesce(pg_column_size(r.output), 0) < 65536
                and (not d.feeds_map or jsonb_typeof(r.output) = 'array') is true as is_usual
        from unnest(reports) r
            cross join lateral (
                select queue_name, kind, feeds_map from pgflowq.steps where step_id = r.step_id offset 0
            ) d
            left join lateral (
                select * from pgflowq.embedded_tasks
                where d.kind = 'single' and run_id = r.run_id and step_id = r.step_id limit 1
            ) t on true
        group by d.queue_name, t.is_whole_run, is_usual
        -- A batch may hold a task's completion and a stale report. The first must find it embedded.
        order by is_usual desc
    loop
        in_failure_handlers := in_failure_handlers || batch.in_failure_handlers;
        if batch.is_whole_run is null then
            with_rows := with_rows || batch.reports;
        elsif batch.is_usual then
            embedded := embedded || pgflowq.complete_embedded_tasks(
                batch.queue_name, batch.reports, batch.message_ids, batch.is_whole_run
            );
        else
            with_rows := with_rows || batch.reports;
            perform pgflowq.separate_tasks(array(
                select (run_id, step_id)::pgflowq.step_ref from unnest(batch.reports)
                except
                select (run_id, step_id)::pgflowq.step_ref from unnest(embedded)
            ));
        end if;
    end loop;

    if with_rows is null then
        if embedded is not null then
            perform pgflowq.advance_runs(embedded => embedded);
        end if;
        return null;
    end if;
    recorded := pgflowq.record_in_task_rows(with_rows);
    perform pgflowq.advance_runs(recorded.endings, embedded => embedded);
    if recorded.stopped_runs is not null then
        perform pgflowq.cancel_idle_steps(recorded.stopped_runs);
        perform pgflowq.start_failure_steps(recorded.stopped_runs);
        perform pgflowq.notify_at_commit('pgflowq_steps');
    end if;
    perform pgflowq.abandon_waits(with_rows);
    if recorded.incomplete is not null then
        waiting := array(
            select r from unnest(with_rows) r
            where outcome = 'waiting' and (token in (select token from unnest(recorded.incomplete))) is true
                -- Another report of the batch may have stopped the run.
                and 'queued' = (
                    select status from pgflowq.run_tasks
                    where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                )
        );
    end if;
    if waiting <> '{}' then
        perform pgflowq.start_checkpoints(waiting);
    end if;
    if recorded.stopped_runs || in_failure_handlers is not null then
        perform pgflowq.outdate_snapshots(recorded.stopped_runs || in_failure_handlers);
        perform pgflowq.release_keys(pgflowq.outermost_runs(recorded.stopped_runs || in_failure_handlers));
    end if;
    return recorded.incomplete;
end
$$;

-- Records reports on tasks that have rows of their own. Returns the endings of the steps that this
-- finishes, the tasks that did not complete, and the stopped runs in which a spared handler ended.
create or replace function pgflowq.record_in_task_rows(
    reports pgflowq.report[],
    out endings pgflowq.step_ending[], out incomplete pgflowq.settled_task[], out stopped_runs uuid[]
)
language plpgsql as $$
declare
    finished pgflowq.settled_task[];
    batch record;
    has_items boolean := false;
begin
    endings := '{}';
    with completed as (
        update pgflowq.run_tasks t
        set status = 'completed', output = coalesce(r.output, 'null'), attempts = t.attempts + 1,
            error = null, traceback = null, finished_at = clock_timestamp()
        from unnest(reports) r
        where t.run_id = any (array[r.run_id]) and t.step_id = r.step_id
            and t.task_index = r.task_index and t.token = r.token and t.status = 'started'
            and r.outcome = 'completed'
        returning (
            t.run_id, t.step_id, t.token, t.status, t.input is not null, t.spared,
            t.queue_name, t.message_id, null, null, coalesce(r.output, 'null'), null, null
        )::pgflowq.settled_task as task
    )
    select array(select task from completed) into finished;

    if cardinality(finished) < cardinality(reports) then
        incomplete := pgflowq.record_incomplete_attempts(reports);
        if cardinality(finished) + coalesce(cardinality(incomplete), 0) < cardinality(reports) then
            -- The other reports are stale, as that of a withdrawn task is.
            perform pgflowq.forget_stopped_handlers(array(select token from unnest(reports)));
        end if;
        finished := finished || array(select s from unnest(incomplete) s where s.status <> 'queued');
    end if;

    for batch in
        select f.queue_name, array_agg(f.message_id) as message_ids, bool_or(f.is_item) as has_items,
            array_agg(f.run_id) filter (where f.spared) as spared_in,
            array_agg(
                (f.run_id, f.step_id, 'completed', f.output, null, null, null, false)
                ::pgflowq.step_ending
            ) filter (where f.status = 'completed' and not f.is_item) as endings
        from unnest(finished) f
        group by f.queue_name
    loop
        if batch.queue_name is not null then
            perform pgflowq.delete_messages(batch.queue_name, batch.message_ids);
        end if;
        endings := endings || batch.endings;
        has_items := has_items or batch.has_items;
        stopped_runs := stopped_runs || batch.spared_in;
    end loop;

    if incomplete is not null then
        endings := endings || array(
            select pgflowq.ending_by_mode(
                s.run_id, s.step_id, d.when_exhausted, 'handler_failed', s.error, s.traceback
            )
            from unnest(incomplete) s,
                lateral (select * from pgflowq.steps where step_id = s.step_id offset 0) d
            where s.status = 'failed' and not d.skips_failed_items
        );
    end if;
    if has_items then
        endings := endings || pgflowq.count_items(finished);
    end if;
end
$$;

-- Decides the fate of the tasks whose report is anything but a completion: back into the queue,
-- exhausted, or cancelled because their run has stopped meanwhile.
--
-- A task that has stored a checkpoint, or begun a wait, has got further than before. So its earlier attempts and
-- lost leases stop counting against it. Its attempts keep their numbers, by which a stream's reader tells them apart.
-- A pass that has missed a stored checkpoint has only gone another way, as when names have the attempt in them.
create or replace function pgflowq.record_incomplete_attempts(reports pgflowq.report[])
returns pgflowq.settled_task[]
language plpgsql as $$
declare
    -- A lost lease is forgiven, and so are two more. It is rarely the task's fault.
    most_lost_leases constant integer := 4;
    incomplete pgflowq.settled_task[];
    batch record;
begin
    with reported as (
        select distinct on (r.token) r.*, t.spared, t.worker_id, t.started_at,
            t.attempts + (r.outcome in ('failed', 'fatal'))::integer as attempts,
            case when has_progressed then t.attempts else t.forgiven_attempts end as forgiven_attempts,
            case when has_progressed then 0 else t.lost_leases end + (r.outcome = 'lost')::integer as lost_leases
        from unnest(reports) r, lateral (
            select * from pgflowq.run_tasks
            where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index offset 0
        ) t, lateral (
            select case when t.attempts > t.forgiven_attempts or t.lost_leases > 0 then (
                select (r.outcome = 'waiting' or bool_or(started_at >= t.started_at)) and not exists (
                    select from pgflowq.unreached_checkpoints
                    where run_id = t.run_id and step_id = t.step_id and task_index = t.task_index
                        and unreached_at >= t.started_at
                )
                from pgflowq.checkpoints
                where run_id = t.run_id and step_id = t.step_id and task_index = t.task_index
            ) end
            offset 0
        ) pass (has_progressed)
        where t.token = r.token and t.status = 'started' and r.outcome <> 'completed'
    ),
    judged as materialized (
        select r.*,
            case
                when r.outcome = 'fatal' or r.lost_leases >= most_lost_leases
                    or r.outcome = 'failed' and (r.attempts - r.forgiven_attempts >= d.max_attempts or r.spared)
                    then 'failed'
                when r.spared then 'cancelled'
                else 'queued'
            end as status,
            -- Without a new time, the task regains its old place.
            case when r.outcome = 'waiting' then now() + interval '36500 days'
            when r.due_at is not null then greatest(r.due_at, now())
            when r.outcome in ('failed', 'snoozed') then
                now() + interval '1s' * coalesce(r.delay, least(
                    d.base_delay * (1 + random() / 5) * case d.backoff
                        when 'exponential' then 2 ^ least(r.attempts - r.forgiven_attempts - 1, 60) else 1
                    end,
                    d.max_delay
                ))
            end as queued_at
        from reported r, lateral (select * from pgflowq.steps where step_id = r.step_id offset 0) d
    ),
    remembered as (
        insert into pgflowq.failed_attempts
            (run_id, step_id, task_index, attempt, worker_id, started_at, error, traceback, misfits)
        select run_id, step_id, task_index, case when outcome <> 'lost' then attempts end,
            worker_id, started_at, error, traceback, misfits
        from judged where outcome in ('failed', 'fatal', 'lost')
    ),
    recorded as (
        update pgflowq.run_tasks t
        set status = j.status, attempts = j.attempts, forgiven_attempts = j.forgiven_attempts,
            lost_leases = j.lost_leases, token = null,
            error = case
                when j.lost_leases >= most_lost_leases then
                    format('%s (%s times)', j.error, j.lost_leases)
                else coalesce(j.error, t.error)
            end,
            traceback = case when j.error is null then t.traceback else j.traceback end,
            -- A declined call gets a lane that the workers which may decline it pass over. A task
            -- that lost its lease may have killed its worker, so it is not prefetched.
            lane = regexp_replace(case j.outcome
                when 'declined' then regexp_replace(t.lane, '(?<=[0-9])::(?!.*\t)', ':declined:')
                else t.lane
            end, '(:solo)?$', case when j.lost_leases > 0 then ':solo' else '' end),
            queued_at = case j.status when 'queued' then coalesce(j.queued_at, t.queued_at) else t.queued_at end,
            started_at = case when j.status <> 'queued' then t.started_at end,
            finished_at = case when j.status <> 'queued' then clock_timestamp() end
        from judged j
        where t.run_id = any (array[j.run_id]) and t.step_id = j.step_id
            and t.task_index = j.task_index
        returning (
            t.run_id, t.step_id, j.token, t.status, t.input is not null, t.spared,
            t.queue_name, t.message_id, t.lane, t.queued_at, null, t.error, t.traceback
        )::pgflowq.settled_task as task
    )
    select array_agg(task) into incomplete from recorded;

    for batch in
        select queue_name, array_agg(message_id) as message_ids,
            array_agg(due_at) as due_at, array_agg(lane) as lanes
        from unnest(incomplete) where status = 'queued' group by queue_name
    loop
        perform pgflowq.release_messages(
            batch.queue_name, batch.message_ids, null, batch.due_at, batch.lanes
        );
    end loop;
    return incomplete;
end
$$;

-- A short cut for a link of a chain: completes a task and gives its worker the next. It writes and
-- returns what settle_tasks and claim_tasks would, in a third of the statements. It does nothing
-- and returns no row unless both tasks are embedded, and nothing else is due in the queue.
create or replace function pgflowq.advance_chain(
    report pgflowq.report, worker uuid, queue text, budget_of_step jsonb, budgets integer[],
    lease interval, bookmark jsonb default null
)
returns setof pgflowq.claim_row
language plpgsql as $$
declare
    result constant jsonb := coalesce(report.output, 'null');
    link record;
    lanes record;
    old_message_id bigint;
    handed_on_at timestamptz;
    new_message_id bigint;
    new_token bigint;
    old_worker uuid;
    old_claimed_at timestamptz;
    outlook pgflowq.claim_row;
begin
    select ended.step_name as ended_name, next.step_id, r.priority, q.pgmq_name,
        pgflowq.task_lane(r.priority, next.step_id, null, r.pinned_commit, r.environment) as lane,
        pgflowq.small_text(r.input) as input,
        pgflowq.run_details(r.environment, r.scheduled_for, r.trace_context, r.status, null, null, null)
            as details
    into link
    from pgflowq.steps ended,
        lateral (
            select step_id from pgflowq.steps
            where step_id = ended.sole_dependents[1] and kind = 'single' and queue_name = queue
                and num_nonnulls(limit_name, if_pattern, if_not_pattern, start_delay) = 0
                and not exists (select from pgflowq.changed_limits where step_id = ended.sole_dependents[1])
            offset 0
        ) next,
        pgflowq.queues q, pgflowq.runs r
    where ended.step_id = report.step_id and report.outcome = 'completed'
        and cardinality(ended.sole_dependents) = 1 and ended.shared_dependents = '{}'
        and ended.queue_name = queue and report.held_slot is not true
        and budgets[(budget_of_step -> next.step_id::text)::integer] > 0
        and q.queue_name = queue and not q.paused and not q.has_turns
        and r.run_id = report.run_id and num_nonnulls(r.root_run_id, r.selected_steps) = 0
    for no key update of r;
    if not found then
        return;
    end if;

    outlook.look_again_in := pgflowq.look_again_for_commits('pgmq.q_' || link.pgmq_name);
    lanes := pgflowq.read_lanes(queue, '', bookmark);
    select queue,
        least(outlook.look_again_in, extract(epoch from min(due_at) - clock_timestamp())), '{}', (
            select message_id from pgflowq.run_steps
            where run_id = report.run_id and step_id = report.step_id and finished_at is null
        )
    into outlook.queue_name, outlook.look_again_in, outlook.awaited_budgets, old_message_id
    from unnest(lanes.heads);
    outlook.details := lanes.bookmark;
    if outlook.look_again_in <= 0 or lanes.is_sample or old_message_id is null then
        return;
    end if;

    handed_on_at := clock_timestamp();
    -- The new message is leased from the start, so nobody is woken for it. Whoever watched the
    -- queue for the end of the old lease sees the new one.
    execute 'select * from pgflowq_queues.replace_' || link.pgmq_name || '($1, $2, $3, $4, $5, $6)'
    into new_message_id, new_token, old_worker, old_claimed_at
    using old_message_id, report.token, pgflowq.task_body(report.run_id, link.step_id, 0), link.lane,
        lease, worker;
    if new_message_id is null then
        return;
    end if;

    update pgflowq.run_steps
    set status = 'completed', output = result, worker_id = old_worker,
        claimed_at = old_claimed_at,
        finished_at = handed_on_at, ended_event = nextval('pgflowq.event_ids')
    where run_id = report.run_id and step_id = report.step_id;
    insert into pgflowq.run_steps
        (run_id, step_id, status, remaining_deps, started_at, started_event, message_id)
    values (
        report.run_id, link.step_id, 'started', 0, handed_on_at, nextval('pgflowq.event_ids'),
        new_message_id
    )
    on conflict (run_id, step_id) do update
    set (status, remaining_deps, started_at, started_event, message_id)
        = ('started', 0, excluded.started_at, excluded.started_event, excluded.message_id);
    perform pgflowq.notify_at_commit('pgflowq_steps');

    return next (
        queue, null, null, link.priority, new_message_id, 1, report.run_id::text, link.step_id,
        0, new_token, 1, 0, null, link.input,
        '{"' || link.ended_name || '":' || pgflowq.small_text(result) || '}', link.details
    )::pgflowq.claim_row;
    return next outlook;
end
$$;
