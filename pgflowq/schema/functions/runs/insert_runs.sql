-- Inserts runs, and returns the steps that depend on no other, for the caller to start. A run of
-- one plain step has none to return: its task is embedded in it, and is sent here.
-- The runs share their version, selected steps and expiry, and either all or none have a parent.
-- `step` is any step of that version. A run whose id exists is left out.
-- Pending runs are only inserted.
create or replace function pgflowq.insert_runs(
    new_runs pgflowq.new_run[], step pgflowq.steps, are_pending boolean default false
)
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    first_run pgflowq.new_run := new_runs[1];
    flow pgflowq.flow_versions;
    message_ids bigint[];
    inserted uuid[];
    with_labels uuid[];
    ready pgflowq.step_ref[] := '{}';
begin
    if cardinality(new_runs) = 0 then
        return '{}';
    elsif step.is_lone_task and not are_pending
        and first_run.selected_steps is null
        and (first_run.root_run_id is null or first_run.parent_checkpoint is not null)
    then
        select pgflowq.send_messages(
            step.queue_name, array_agg(pgflowq.task_body(run_id, step.step_id, 0)),
            array_agg(pgflowq.lane_with_keys(
                pgflowq.task_lane(coalesce(priority, 0), step.step_id, null, pinned_commit, environment),
                step.lane_keys, key_fields
            )),
            array_agg(not_before)
        )
        into message_ids from unnest(new_runs);
    else
        select first_steps, branch_ends into flow.first_steps, flow.branch_ends
        from pgflowq.flow_versions where version_id = first_run.version_id;
    end if;

    if first_run.idempotency_key is not null and cardinality(new_runs) > 1 then
        -- In order of key, so that two batches cannot deadlock.
        select array_agg(run), array_agg(message_id) filter (where message_id is not null)
        into new_runs, message_ids
        from (
            select * from (
                select unnest(new_runs), unnest(message_ids), generate_subscripts(new_runs, 1)
            ) as given (run, message_id, place)
            order by (run).idempotency_key collate "C", place
        ) sorted;
    end if;

    with created as (
        insert into pgflowq.runs (
            run_id, flow_name, version_id, priority, input, idempotency_key, not_before,
            selected_steps, workflow_name, scheduled_for, environment, release_id,
            pinned_commit, trace_context, root_run_id, parent_run_id, parent_step_id,
            parent_task_index, remaining_branches, retention, task_step_id, task_message_id,
            labels, key_fields, parent_checkpoint
        )
        select run_id, step.flow_name, version_id, coalesce(priority, 0), coalesce(input, 'null'),
            idempotency_key, not_before, selected_steps, workflow_name, scheduled_for,
            environment, release_id, pinned_commit, trace_context, root_run_id, parent_run_id,
            parent_step_id, parent_task_index, flow.branch_ends,
            case when root_run_id is null then step.retention end,
            case when message_ids is not null then step.step_id end, message_ids[ordinality],
            labels, key_fields, parent_checkpoint
        from unnest(new_runs) with ordinality
        on conflict do nothing
        returning run_id, labels is not null as has_labels
    )
    select coalesce(array_agg(run_id), '{}'), array_agg(run_id) filter (where has_labels)
    into inserted, with_labels from created;

    if with_labels is not null then
        perform pgflowq.index_labels(with_labels);
    end if;
    if first_run.expires_at is not null then
        insert into pgflowq.expiring_runs select unnest(inserted), first_run.expires_at;
    end if;
    -- advance_run_index may have passed an id this old, as when the client's clock is behind.
    if pgflowq.first_run_id_at(clock_timestamp() - interval '5s') > any (inserted) then
        perform pgflowq.index_runs(inserted);
        perform pgflowq.mark_counts_stale(inserted);
    end if;
    if cardinality(inserted) < cardinality(new_runs) then
        perform pgflowq.delete_messages(step.queue_name, array(
            select message_ids[ordinality] from unnest(new_runs) with ordinality
            where run_id not in (select unnest(inserted))
        ))
        where message_ids is not null;
        perform pgflowq.wait_for_standby();
        -- `runs` has room for a key once in each flow, and a run of another environment has that place.
        -- `idempotency_keys` has both.
        ready := pgflowq.insert_runs(
            array(
                select jsonb_populate_record(r, '{"idempotency_key": null}') from unnest(new_runs) r
                where r.idempotency_key is not null
                    and not exists (select from pgflowq.runs where run_id = r.run_id offset 0)
            ),
            step, are_pending
        );
    end if;
    if message_ids is not null or are_pending then
        return '{}';
    end if;
    return ready || array(
        select (run_id, step_id)::pgflowq.step_ref
        from unnest(inserted) run_id, unnest(flow.first_steps) step_id
    );
end
$$;
