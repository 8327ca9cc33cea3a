-- Ends a task's waits that are due. Those and all others that have ended since its last pass began then get
-- their places, in the order in which they ended, and after everything that an earlier pass was given.
create or replace function pgflowq.place_ended_waits(task pgflowq.handler_write)
returns void
language plpgsql as $$
begin
    -- The row's lock decides between a timeout and a signal, for this pass and every later one.
    with ended as materialized (
        select ctid, coalesce(finished_at, due_at) as ended_at, event_id from pgflowq.checkpoints
        where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
            and kind <> 'value' and ended_event is null
            and (status in ('completed', 'failed') or status = 'started' and due_at <= clock_timestamp())
        for update skip locked
    ),
    placed as materialized (
        select ctid, ended_at, nextval('pgflowq.event_ids') as place
        from (select * from ended order by ended_at, event_id) in_order
    )
    update pgflowq.checkpoints c
    set ended_event = p.place, finished_at = p.ended_at,
        status = case when c.status <> 'started' then c.status when c.kind = 'sleep' then 'completed' else 'failed' end
    from placed p
    where c.ctid = p.ctid;
end
$$;
