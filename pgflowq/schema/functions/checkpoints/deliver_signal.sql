-- Gives a run's signal, if it has been sent, to one checkpoint or else to all that wait for it.
-- Returns their tasks, for the caller to wake.
create or replace function pgflowq.deliver_signal(
    run uuid, signal_name text, only_to pgflowq.checkpoints default null, out tasks pgflowq.task_ref[]
)
language plpgsql as $$
declare
    sent constant jsonb := (
        select payload from pgflowq.checkpoint_signals where run_id = run and name = signal_name
    );
begin
    if sent is null then
        return;
    end if;
    tasks := array[(run, only_to.step_id, only_to.task_index)::pgflowq.task_ref];
    if only_to.name is null then
        tasks := array(
            select (run_id, step_id, task_index)::pgflowq.task_ref from pgflowq.checkpoints
            where run_id = run and name = signal_name and kind = 'signal' and status = 'started'
        );
    end if;
    update pgflowq.checkpoints c set status = 'completed', finished_at = clock_timestamp(), value = sent
    from unnest(tasks) t
    where c.run_id = any (array[t.run_id]) and c.step_id = t.step_id and c.task_index = t.task_index
        and c.name = signal_name and c.status = 'started';
end
$$;
