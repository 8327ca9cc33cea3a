-- Inserts runs, and returns the steps that depend on no other, for the caller to start. A run of
-- one plain step has none to return: its task is embedded in it, and is sent here.
-- A run whose id or idempotency key exists is left out.
create or replace function pgflowq.insert_runs(new_runs pgflowq.new_run[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    batch record;
    flow pgflowq.flow_versions;
    step pgflowq.steps;
    message_ids bigint[];
    inserted uuid[];
    ready pgflowq.step_ref[] := '{}';
begin
    for batch in
        select r.version_id, r.selected_steps is null and r.root_run_id is null as may_embed,
            array_agg(r) as runs, min(r.run_id::text collate "C") as lowest_id
        from unnest(new_runs) r
        group by 1, 2
    loop
        select * into step from pgflowq.steps where version_id = batch.version_id limit 1;
        if not found then
            raise exception 'Flow version % is not visible to this transaction.', batch.version_id
                using errcode = 'PQ001', hint =
                    'It was registered after the snapshot was taken. Run the transaction again.';
        end if;

        if step.is_lone_task and batch.may_embed then
            select pgflowq.send_messages(
                step.queue_name, array_agg(pgflowq.task_body(run_id, step.step_id, 0)),
                array_agg(pgflowq.task_lane(coalesce(priority, 0), step.step_id, null, pinned_commit)),
                array_agg(not_before)
            )
            into message_ids from unnest(batch.runs);
            flow := null;
        else
            message_ids := null;
            select first_steps, branch_ends into flow.first_steps, flow.branch_ends
            from pgflowq.flow_versions where version_id = batch.version_id;
        end if;

        with created as (
            insert into pgflowq.runs (
                run_id, flow_name, version_id, priority, input, idempotency_key, not_before,
                selected_steps, workflow_name, scheduled_for, environment, release_id,
                pinned_commit, trace_context, root_run_id, parent_run_id, parent_step_id,
                parent_task_index, remaining_branches, retention, step_id, message_id
            )
            select run_id, step.flow_name, version_id, coalesce(priority, 0), coalesce(input, 'null'),
                idempotency_key, not_before, selected_steps, workflow_name, scheduled_for,
                environment, release_id, pinned_commit, trace_context, root_run_id, parent_run_id,
                parent_step_id, parent_task_index, flow.branch_ends,
                case when root_run_id is null then step.retention end,
                case when message_ids is not null then step.step_id end, message_ids[ordinality]
            from unnest(batch.runs) with ordinality
            on conflict do nothing
            returning run_id
        )
        select array(select run_id from created) into inserted;

        -- advance_run_index may have passed an id this old, as when the client's clock is behind.
        if batch.lowest_id < pgflowq.first_run_id_at(clock_timestamp() - interval '5s')::text then
            perform pgflowq.index_runs(inserted);
        end if;
        if message_ids is null then
            ready := ready || array(
                select (run_id, step_id)::pgflowq.step_ref
                from unnest(inserted) run_id, unnest(flow.first_steps) step_id
            );
        end if;
        if cardinality(inserted) < cardinality(batch.runs) then
            perform pgflowq.delete_messages(step.queue_name, array(
                select message_ids[ordinality] from unnest(batch.runs) with ordinality
                where run_id not in (select unnest(inserted))
            ))
            where message_ids is not null;
            -- A run that exists may have reached no standby yet, if its own commit was interrupted.
            -- Only a transaction that writes waits for a synchronous one, and this is the least write.
            perform from pgflowq.settings for key share;
        end if;
    end loop;
    return ready;
end
$$;
