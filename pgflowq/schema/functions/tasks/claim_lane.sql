-- Leases messages of one lane and starts their tasks. It never waits: a message whose task is
-- locked goes back. Small payloads come along, and a null one is fetched when it is needed.
create or replace function pgflowq.claim_lane(
    worker uuid, queue text, lane_name text, lane_priority integer, first_due_at timestamptz,
    step pgflowq.steps, wanted integer, lease interval
)
returns pgflowq.claim_row[]
language plpgsql as $$
declare
    small constant integer := 2048;
    messages pgflowq.task_message[] := pgflowq.read_task_messages(array(
        select m from pgflowq.lease_messages(queue, lane_name, first_due_at, wanted, lease) m
    ));
    claimed pgflowq.claim_row[];
begin
    with pair as materialized (
        select m.lease_token, (
            select t.ctid from pgflowq.step_tasks t
            where t.run_id = m.run_id and t.step_id = step.step_id and t.task_index = m.task_index
                and t.message_id = m.message_id and t.queue_name = queue and t.finished_at is null
            for no key update skip locked
        ) as task_row
        from unnest(messages) m
    ),
    started as (
        update pgflowq.step_tasks t
        set status = 'started', token = nextval('pgflowq.claim_tokens'), worker_id = worker,
            started_at = clock_timestamp()
        from pair
        where t.ctid = pair.task_row
        returning t.message_id, pair.lease_token, t.run_id, t.task_index, t.token, t.attempts,
            t.lost_leases, case when pg_column_size(t.input) <= small then t.input::text end as item
    )
    select array(
        select (
            queue, null, null, lane_priority,
            t.message_id, t.lease_token, t.run_id::text, step.step_id, t.task_index, t.token,
            t.attempts + 1, t.lost_leases, t.item,
            case when step.kind <> 'map' and pg_column_size(r.input) <= small then r.input::text end,
            case when step.kind <> 'map' and step.depends_on <> '{}' then (
                select case when count(*) = count(*) filter (where pg_column_size(output) <= small)
                    then coalesce(
                        jsonb_object_agg(step_name, output)
                            filter (where pg_column_size(output) <= small),
                        '{}'
                    )::text
                end
                from pgflowq.step_states
                where run_id = t.run_id and step_id = any (step.depends_on) and status = 'completed'
            ) end,
            case when r.has_details then jsonb_build_object(
                'environment', r.environment, 'scheduled_for', r.scheduled_for,
                'trace_context', r.trace_context, 'status', r.status,
                'failed_step', r.failed_step, 'error', r.error, 'traceback', r.traceback
            )::text end
        )::pgflowq.claim_row
        from started t, lateral (
            select *, num_nonnulls(environment, scheduled_for, trace_context, finished_at) > 0
                as has_details
            from pgflowq.runs where run_id = t.run_id offset 0
        ) r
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
