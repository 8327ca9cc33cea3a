-- Inserts runs, and returns the steps that depend on no other, for the caller to start. A run of
-- one plain step has none to return: its task is embedded in it, and is sent here.
-- The runs are of one version and select the same steps, and either all or none are subflows.
-- A run whose id or idempotency key exists is left out.
create or replace function pgflowq.insert_runs(new_runs pgflowq.new_run[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    first_run pgflowq.new_run := new_runs[1];
    flow pgflowq.flow_versions;
    step pgflowq.steps;
    message_ids bigint[];
    inserted uuid[];
begin
    select * into step from pgflowq.steps where version_id = first_run.version_id limit 1;
    if not found then
        if cardinality(new_runs) = 0 then
            return '{}';
        end if;
        raise exception 'Flow version % is not visible to this transaction.', first_run.version_id
            using errcode = 'PQ001', hint =
                'It was registered after the snapshot was taken. Run the transaction again.';
    end if;

    if step.is_lone_task and first_run.selected_steps is null and first_run.root_run_id is null then
        select pgflowq.send_messages(
            step.queue_name, array_agg(pgflowq.task_body(run_id, step.step_id, 0)),
            array_agg(pgflowq.task_lane(coalesce(priority, 0), step.step_id, null, pinned_commit)),
            array_agg(not_before)
        )
        into message_ids from unnest(new_runs);
    else
        select first_steps, branch_ends into flow.first_steps, flow.branch_ends
        from pgflowq.flow_versions where version_id = first_run.version_id;
    end if;

    with created as (
        insert into pgflowq.runs (
            run_id, flow_name, version_id, priority, input, idempotency_key, not_before,
            selected_steps, workflow_name, scheduled_for, environment, release_id,
            pinned_commit, trace_context, root_run_id, parent_run_id, parent_step_id,
            parent_task_index, remaining_branches, retention, task_step_id, task_message_id
        )
        select run_id, step.flow_name, version_id, coalesce(priority, 0), coalesce(input, 'null'),
            idempotency_key, not_before, selected_steps, workflow_name, scheduled_for,
            environment, release_id, pinned_commit, trace_context, root_run_id, parent_run_id,
            parent_step_id, parent_task_index, flow.branch_ends,
            case when root_run_id is null then step.retention end,
            case when message_ids is not null then step.step_id end, message_ids[ordinality]
        from unnest(new_runs) with ordinality
        on conflict do nothing
        returning run_id
    )
    select array(select run_id from created) into inserted;

    -- advance_run_index may have passed an id this old, as when the client's clock is behind.
    if pgflowq.first_run_id_at(clock_timestamp() - interval '5s') > any (inserted) then
        perform pgflowq.index_runs(inserted);
    end if;
    if cardinality(inserted) < cardinality(new_runs) then
        perform pgflowq.delete_messages(step.queue_name, array(
            select message_ids[ordinality] from unnest(new_runs) with ordinality
            where run_id not in (select unnest(inserted))
        ))
        where message_ids is not null;
        -- A run that exists may have reached no standby yet, if its own commit was interrupted.
        -- Only a transaction that writes waits for a synchronous one, and this is the least write.
        perform from pgflowq.settings for key share;
    end if;
    if message_ids is not null then
        return '{}';
    end if;
    return array(
        select (run_id, step_id)::pgflowq.step_ref
        from unnest(inserted) run_id, unnest(flow.first_steps) step_id
    );
end
$$;
