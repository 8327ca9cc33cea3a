-- Ends a wait while its handler runs, because its signal has come or else its time is up. One that has ended
-- already stays as it is. It returns the wait's row, or null if another transaction has that locked.
create or replace function pgflowq.end_wait(wait pgflowq.handler_write)
returns pgflowq.checkpoints
language plpgsql as $$
declare
    place constant bigint := nextval('pgflowq.event_ids');
    sent constant jsonb := (
        select payload from pgflowq.checkpoint_signals
        where run_id = wait.run_id and name = wait.name collate "C" and wait.kind = 'signal'
    );
    ended pgflowq.checkpoints;
begin
    select * into ended from pgflowq.checkpoints
    where run_id = wait.run_id and step_id = wait.step_id and task_index = wait.task_index
        and name = wait.name collate "C"
    for update skip locked;
    if not found and exists (
        select from pgflowq.checkpoints
        where run_id = wait.run_id and step_id = wait.step_id and task_index = wait.task_index
            and name = wait.name collate "C"
    ) then
        return null;
    elsif ended.status in ('completed', 'failed') then
        update pgflowq.checkpoints set ended_event = coalesce(ended_event, place)
        where run_id = wait.run_id and step_id = wait.step_id and task_index = wait.task_index
            and name = wait.name collate "C"
        returning * into ended;
        return ended;
    end if;

    -- The waits of one batch start at one time, or last_waits would take the later to rest on the earlier.
    insert into pgflowq.checkpoints (
        run_id, step_id, task_index, name, kind, inside, status, value, event_id, ended_event, started_at, finished_at
    )
    values (
        wait.run_id, wait.step_id, wait.task_index, wait.name, wait.kind, wait.inside,
        case when wait.kind = 'sleep' or sent is not null then 'completed' else 'failed' end, sent,
        place, place, now(), clock_timestamp()
    )
    on conflict (run_id, step_id, task_index, name) do update
    set status = excluded.status, value = excluded.value, ended_event = place, finished_at = excluded.finished_at
    returning * into ended;
    return ended;
end
$$;
