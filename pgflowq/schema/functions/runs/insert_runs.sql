-- Inserts runs with their steps, and returns the steps that depend on no other. A run whose id or
-- idempotency key exists is left out.
create or replace function pgflowq.insert_runs(new_runs pgflowq.new_run[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    roots pgflowq.step_ref[];
    unknown_version integer;
    created_count integer;
begin
    with created as (
        insert into pgflowq.runs (
            run_id, flow_name, version_id, remaining_steps, priority, input, idempotency_key,
            not_before, selected_steps, workflow_name, scheduled_for, environment, release_id,
            pinned_commit, trace_context, root_run_id, parent_run_id, parent_step_id,
            parent_task_index
        )
        select r.run_id, coalesce(flow.name, ''), r.version_id, flow.step_count,
            coalesce(r.priority, 0), coalesce(r.input, 'null'), r.idempotency_key,
            r.not_before, r.selected_steps, r.workflow_name, r.scheduled_for, r.environment,
            r.release_id, r.pinned_commit, r.trace_context, r.root_run_id, r.parent_run_id,
            r.parent_step_id, r.parent_task_index
        from unnest(new_runs) r, lateral (
            select min(flow_name), count(*) from pgflowq.steps
            where version_id = r.version_id and kind <> 'failure'
        ) as flow (name, step_count)
        on conflict do nothing
        returning run_id, version_id, remaining_steps
    ),
    states as (
        insert into pgflowq.step_states
            (run_id, step_id, flow_name, step_name, is_leaf, remaining_deps)
        select created.run_id, s.step_id, s.flow_name, s.step_name,
            s.sole_dependents = '{}' and s.shared_dependents = '{}', cardinality(s.depends_on)
        from created, lateral (
            select * from pgflowq.steps
            where version_id = created.version_id and kind <> 'failure' offset 0
        ) s
        returning run_id, step_id, remaining_deps
    )
    select array(select (run_id, step_id)::pgflowq.step_ref from states where remaining_deps = 0),
        (select min(version_id) from created where remaining_steps = 0),
        (select count(*) from created)
    into roots, unknown_version, created_count;

    if unknown_version is not null then
        raise exception 'Flow version % is not visible to this transaction.', unknown_version
            using errcode = 'PQ001',
                hint = 'It was registered after the snapshot was taken. Run the transaction again.';
    end if;
    -- A run that exists may have reached no standby yet, if its own commit was interrupted. Only
    -- a transaction that writes waits for a synchronous one, and a row lock is the least write.
    if created_count < cardinality(new_runs) then
        perform from pgflowq.settings for key share;
    end if;
    return roots;
end
$$;
