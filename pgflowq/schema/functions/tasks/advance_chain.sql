-- A short cut for a link of a chain: completes a task and gives its worker the next. It writes and
-- returns what settle_tasks and claim_tasks would, in a third of the statements. It does nothing
-- and returns no row unless the steps and the run are plain, and nothing else is due in the queue.
create or replace function pgflowq.advance_chain(
    report pgflowq.report, worker uuid, queue text, budget_of_step jsonb, budgets integer[],
    lease interval
)
returns setof pgflowq.claim_row
language plpgsql as $$
declare
    small constant integer := 2048;
    result constant jsonb := coalesce(report.output, 'null');
    link record;
    run record;
    old_message_id bigint;
    next_lane text;
    claim pgflowq.claim_row;
    outlook pgflowq.claim_row;
begin
    select ended.step_name as ended_name, next.step_id, next.flow_name, next.step_name into link
    from pgflowq.steps ended,
        lateral (select * from pgflowq.steps where step_id = ended.sole_dependents[1] offset 0) next
    where ended.step_id = report.step_id
        and cardinality(ended.sole_dependents) = 1 and ended.shared_dependents = '{}'
        and ended.kind = 'single' and ended.queue_name = queue and ended.limit_name is null
        and next.kind = 'single' and next.queue_name = queue
        and num_nonnulls(next.limit_name, next.if_pattern, next.if_not_pattern, next.start_delay) = 0
        and budgets[(budget_of_step -> next.step_id::text)::integer] > 0
        and not (select paused from pgflowq.queues where queue_name = queue);
    if not found or report.outcome <> 'completed' then
        return;
    end if;

    select priority, pinned_commit,
        case when pg_column_size(input) <= small then input::text end as input
    into run
    from pgflowq.runs
    where run_id = report.run_id and num_nonnulls(
        finished_at, root_run_id, selected_steps, environment, scheduled_for, trace_context
    ) = 0
    for no key update;
    if not found then
        return;
    end if;

    select queue, extract(epoch from min(due_at) - clock_timestamp()), '{}'
    into outlook.queue_name, outlook.look_again_in, outlook.awaited_budgets
    from pgflowq.waiting_lanes(queue);
    if outlook.look_again_in <= 0 then
        return;
    end if;

    update pgflowq.step_tasks
    set status = 'completed', output = result, attempts = attempts + 1,
        error = null, traceback = null, finished_at = clock_timestamp()
    where run_id = report.run_id and step_id = report.step_id and task_index = 0
        and token = report.token and status = 'started' and not spared
    returning message_id into old_message_id;
    if not found then
        return;
    end if;

    update pgflowq.step_states
    set status = 'completed', output = result,
        finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
    where run_id = report.run_id and step_id = report.step_id;
    update pgflowq.runs set remaining_steps = remaining_steps - 1 where run_id = report.run_id;
    update pgflowq.step_states
    set status = 'started', remaining_deps = 0,
        started_at = clock_timestamp(), started_event = nextval('pgflowq.event_ids')
    where run_id = report.run_id and step_id = link.step_id;

    next_lane := pgflowq.task_lane(run.priority, link.step_id, null, run.pinned_commit);
    insert into pgflowq.step_tasks (
        run_id, step_id, task_index, flow_name, step_name, status, token, worker_id, started_at,
        queue_name, lane, message_id
    )
    values (
        report.run_id, link.step_id, 0, link.flow_name, link.step_name, 'started',
        nextval('pgflowq.claim_tokens'), worker, clock_timestamp(), queue, next_lane,
        pgflowq.replace_message(
            queue, old_message_id,
            jsonb_build_object('run_id', report.run_id, 'step_id', link.step_id, 'task_index', 0),
            next_lane, lease
        )
    )
    returning queue, null, null, run.priority, message_id, 1, run_id, step_id, task_index, token,
        1, 0, null, run.input,
        case when pg_column_size(result) <= small then jsonb_build_object(link.ended_name, result) end,
        null
    into claim;
    perform pg_notify('pgflowq_steps', '');

    return next claim;
    return next outlook;
end
$$;
