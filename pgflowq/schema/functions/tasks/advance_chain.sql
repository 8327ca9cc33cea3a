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
