-- Starts what handlers have stopped to wait for. Their tasks are back in their queues, not due for a
-- century, and the caller holds their runs' locks. So does whoever sends a signal or ends a child run,
-- which is why neither can be missed.
--
-- A report's output is an array of calls. Each has a `name` and a `kind`, which is `runs` with what
-- create_child_runs needs, or that of another wait with `seconds` or `until`. The kind `dropped` names a wait
-- that the handler has given up, such as the loser of a race.
create or replace function pgflowq.start_checkpoints(reports pgflowq.report[])
returns void
language plpgsql as $$
declare
    call record;
    checkpoint pgflowq.checkpoints;
    tasks pgflowq.task_ref[];
    due_at timestamptz[];
    ready pgflowq.step_ref[] := '{}';
    children pgflowq.run_stop[];
    awaiting_signals uuid[];
begin
    with dropped as (
        update pgflowq.checkpoints c set status = 'cancelled', finished_at = clock_timestamp()
        where c.status = 'started' and c.ctid = any (array(
            select stored.ctid
            from unnest(reports) r, jsonb_to_recordset(r.output) as called (name text, kind text), lateral (
                select ctid from pgflowq.checkpoints
                where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                    and name = called.name collate "C"
                offset 0
            ) stored
            where called.kind = 'dropped'
        ))
        returning c.child_run_ids
    )
    select array_agg((child, 'cancelled', null, null, null)::pgflowq.run_stop) into children
    from dropped, unnest(child_run_ids) child;
    if children is not null then
        perform pgflowq.stop_runs(children);
    end if;

    for call in
        select r.run_id, r.step_id, r.task_index, c.*
        from unnest(reports) r, jsonb_to_recordset(r.output) as c (
            name text, kind text, inside text[], seconds float8, until timestamptz,
            is_many boolean, version_id integer, levels integer, inputs jsonb
        )
        where c.kind <> 'dropped'
    loop
        insert into pgflowq.checkpoints as c (run_id, step_id, task_index, name, kind, inside, is_many, status, due_at)
        values (
            call.run_id, call.step_id, call.task_index, call.name, call.kind, call.inside, call.is_many, 'started',
            coalesce(call.until, clock_timestamp() + call.seconds * interval '1s')
        )
        -- After a retry, a sleep ends when it would have, and a timeout is counted anew.
        on conflict (run_id, step_id, task_index, name) do update
        set status = 'started', finished_at = null, ended_event = null, value = null,
            due_at = case c.kind when 'sleep' then c.due_at else excluded.due_at end
        where c.status = 'cancelled'
        returning * into checkpoint;
        continue when not found;

        if checkpoint.kind = 'signal' then
            perform pgflowq.deliver_signal(checkpoint.run_id, checkpoint.name, checkpoint);
            awaiting_signals := awaiting_signals || checkpoint.run_id;
        elsif checkpoint.child_run_ids is not null then
            perform pgflowq.resume_child_runs(checkpoint);
        elsif checkpoint.kind = 'runs' then
            ready := ready || pgflowq.create_child_runs(checkpoint, call.version_id, call.levels, call.inputs);
        end if;
    end loop;
    if awaiting_signals is not null then
        perform pgflowq.outdate_snapshots(awaiting_signals);
    end if;
    perform pgflowq.advance_runs(ready => ready);

    select array_agg((r.run_id, r.step_id, r.task_index)::pgflowq.task_ref), array_agg(first_end.due_at)
    into tasks, due_at
    from unnest(reports) r, lateral (
        select min(case when c.status <> 'started' or c.due_at < now() then now() else c.due_at end) as due_at
        from jsonb_to_recordset(r.output) as called (name text, kind text), lateral (
            select * from pgflowq.checkpoints
            where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                and name = called.name collate "C"
            offset 0
        ) c
        where called.kind <> 'dropped'
    ) first_end
    where first_end.due_at is not null;
    perform pgflowq.wake_tasks(tasks, due_at);
    perform pgflowq.notify_at_commit('pgflowq_steps');
end
$$;
