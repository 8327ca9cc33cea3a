-- Creates tasks that are runs of another flow. They have no message and hold no worker.
-- Returns the first steps of the new runs.
create or replace function pgflowq.create_subflows(tasks pgflowq.new_task[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    children pgflowq.new_run[];
    of_one_version pgflowq.new_run[];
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
    select array_agg(pgflowq.child_of(
        r.run, t.step_id, t.task_index, null, t.child_run_id, d.child_version_id,
        coalesce(t.input, pgflowq.step_source(t.run_id, d.source_step_id)),
        greatest((r.run).not_before, clock_timestamp()) + coalesce(d.start_delay, 0) * interval '1s'
    ))
    into children
    from created t,
        lateral (select * from pgflowq.steps where step_id = t.step_id offset 0) d,
        lateral (select run from pgflowq.runs run where run_id = t.run_id offset 0) r;

    for of_one_version in select array_agg(c) from unnest(children) c group by c.version_id loop
        ready := ready || pgflowq.insert_children(of_one_version);
    end loop;
    return ready;
end
$$;
