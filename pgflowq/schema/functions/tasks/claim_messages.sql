-- Claims the tasks of messages that a worker has just leased. An embedded task's claim is written in its
-- message alone, and any other's in its row. It never waits: a message whose row is locked goes
-- back. Small payloads come along, and a null one is fetched when it is needed.
create or replace function pgflowq.claim_messages(
    worker uuid, queue text, lane_priority integer, step pgflowq.steps, leased pgflowq.leased_message[]
)
returns pgflowq.claim_row[]
language plpgsql as $$
declare
    messages pgflowq.task_message[] := pgflowq.read_task_messages(leased);
    claimed pgflowq.claim_row[] := '{}';
begin
    if exists (select from pgflowq.expiring_runs) then
        messages := pgflowq.begin_in_time(queue, messages);
    end if;
    if step.kind = 'single' and step.queue_name = queue then
        claimed := array(
            select (
                queue, null, null, lane_priority, m.message_id, m.lease_token, m.run_id::text,
                step.step_id, 0, m.claim_token, 1, 0, null, pgflowq.small_text(r.input),
                case when step.depends_on <> '{}'
                    then (select * from pgflowq.small_text_of_outputs(r.run_id, step.depends_on))
                end,
                pgflowq.run_details(r.environment, r.scheduled_for, r.trace_context, r.status,
                    r.failed_step, r.error, r.traceback)
            )::pgflowq.claim_row
            from unnest(messages) m,
                lateral (select * from pgflowq.runs where run_id = m.run_id offset 0) r
            where r.finished_at is null and m.message_id = case r.task_step_id
                when step.step_id then r.task_message_id
                else (
                    select message_id from pgflowq.run_steps
                    where run_id = m.run_id and step_id = step.step_id and finished_at is null
                )
            end
        );
        if cardinality(claimed) = cardinality(messages) then
            return claimed;
        end if;
    end if;

    with pair as materialized (
        select m.lease_token, (
            select t.ctid from pgflowq.run_tasks t
            where t.run_id = m.run_id and t.step_id = step.step_id and t.task_index = m.task_index
                and t.message_id = m.message_id and t.queue_name = queue and t.finished_at is null
            for no key update skip locked
        ) as task_row
        from unnest(messages) m
    ),
    started as (
        update pgflowq.run_tasks t
        set status = 'started', token = nextval('pgflowq.claim_tokens'), worker_id = worker,
            started_at = clock_timestamp()
        from pair
        where t.ctid = pair.task_row
        returning t.message_id, pair.lease_token, t.run_id, t.task_index, t.token, t.attempts,
            t.forgiven_attempts, t.lost_leases, pgflowq.small_text(t.input) as item
    )
    select claimed || array(
        select (
            queue, null, null, lane_priority, t.message_id, t.lease_token, t.run_id::text,
            step.step_id, t.task_index, t.token, t.attempts + 1, t.lost_leases, t.item,
            case when step.kind <> 'map' then pgflowq.small_text(r.input) end,
            case when step.kind <> 'map' and step.depends_on <> '{}'
                then (select * from pgflowq.small_text_of_outputs(t.run_id, step.depends_on))
            end,
            pgflowq.with_retry_details(
                pgflowq.run_details(r.environment, r.scheduled_for, r.trace_context, r.status,
                    r.failed_step, r.error, r.traceback),
                r.retried_at, t.forgiven_attempts
            )
        )::pgflowq.claim_row
        from started t, lateral (select * from pgflowq.runs where run_id = t.run_id offset 0) r
    ) into claimed;

    if cardinality(claimed) < cardinality(messages) then
        perform pgflowq.return_messages(queue, array(
            select m from unnest(messages) m
            where m.message_id not in (select message_id from unnest(claimed))
        ));
    end if;
    return claimed;
end
$$;
