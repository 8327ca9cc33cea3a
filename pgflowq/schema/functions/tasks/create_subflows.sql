-- Creates tasks that are runs of another flow. They have no message and hold no worker.
-- Returns the first steps of the new runs.
create or replace function pgflowq.create_subflows(tasks pgflowq.new_task[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    children pgflowq.new_run[];
    of_one_version pgflowq.new_run[];
    step pgflowq.steps;
    ready pgflowq.step_ref[] := '{}';
begin
    with created as (
        insert into pgflowq.run_tasks (
            run_id, step_id, task_index, input, status, token, started_at, child_run_id
        )
        select t.run_id, t.step_id, t.task_index, t.input,
            'started', nextval('pgflowq.claim_tokens'), clock_timestamp(), pgflowq.new_run_id()
        from unnest(tasks) t
        -- A retry has left the task in place, to resume its run.
        on conflict do nothing
        returning *
    )
    select array_agg((
        t.child_run_id, d.child_version_id,
        coalesce(t.input, pgflowq.step_source(t.run_id, d.source_step_id)), r.priority, null,
        greatest(r.not_before, clock_timestamp()) + coalesce(d.start_delay, 0) * interval '1s',
        null, null, r.scheduled_for, r.environment, r.release_id, r.pinned_commit, r.trace_context,
        coalesce(r.root_run_id, r.run_id), t.run_id, t.step_id, t.task_index, r.labels, null
    )::pgflowq.new_run)
    into children
    from created t,
        lateral (select * from pgflowq.steps where step_id = t.step_id offset 0) d,
        lateral (select * from pgflowq.runs where run_id = t.run_id offset 0) r;

    for of_one_version in select array_agg(c) from unnest(children) c group by c.version_id loop
        select * into step from pgflowq.steps where version_id = (of_one_version[1]).version_id limit 1;
        if step.run_keys is not null then
            of_one_version := pgflowq.with_key_fields(of_one_version, step.run_keys);
        end if;
        ready := ready || pgflowq.insert_runs(of_one_version, step);
    end loop;
    return ready;
end
$$;
