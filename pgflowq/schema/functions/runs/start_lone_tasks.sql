-- A short cut for `delay()`: runs of a flow that is one plain step, with no options. It writes
-- what the general path would, in half the statements. Returns false if that has to follow: for any
-- other flow, or if a run existed.
create or replace function pgflowq.start_lone_tasks(runs jsonb, version integer)
returns boolean
language plpgsql as $$
declare
    step pgflowq.steps;
    lane text;
    run_ids uuid[];
    bodies jsonb[];
begin
    select * into step from pgflowq.steps where version_id = version limit 1;
    if step.is_lone_task is not true then
        return false;
    end if;

    with created as (
        insert into pgflowq.runs (run_id, flow_name, version_id, remaining_steps, priority, input)
        select (run ->> 'run_id')::uuid, step.flow_name, version, 1, 0,
            coalesce(run -> 'input', 'null')
        from jsonb_array_elements(runs) run
        on conflict (run_id) do nothing
        returning run_id
    ),
    started as (
        insert into pgflowq.step_states (
            run_id, step_id, flow_name, step_name, status, is_leaf, remaining_deps,
            started_at, started_event
        )
        select run_id, step.step_id, step.flow_name, step.step_name, 'started', true, 0,
            clock_timestamp(), nextval('pgflowq.event_ids')
        from created
    )
    select array_agg(run_id),
        array_agg(jsonb_build_object('run_id', run_id, 'step_id', step.step_id, 'task_index', 0))
    into run_ids, bodies
    from created;

    if run_ids is not null then
        lane := pgflowq.task_lane(0, step.step_id, null, null);
        insert into pgflowq.step_tasks
            (run_id, step_id, task_index, flow_name, step_name, queue_name, lane, message_id)
        select unnest(run_ids), step.step_id, 0, step.flow_name, step.step_name, step.queue_name,
            lane, unnest(pgflowq.send_messages(
                step.queue_name, bodies, array_fill(lane, array[cardinality(run_ids)]), null
            ));
    end if;
    return coalesce(cardinality(run_ids), 0) = jsonb_array_length(runs);
end
$$;
