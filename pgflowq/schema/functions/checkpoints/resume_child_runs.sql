-- Takes up those of a checkpoint's runs that have stopped, now that a retry has come back to it.
create or replace function pgflowq.resume_child_runs(checkpoint pgflowq.checkpoints)
returns void
language plpgsql as $$
declare
    stopped constant uuid[] := array(
        select run_id from pgflowq.runs
        where run_id = any (checkpoint.child_run_ids) and status in ('failed', 'cancelled')
    );
begin
    update pgflowq.checkpoints
    set remaining_runs = (
        select count(*) from pgflowq.runs where run_id = any (checkpoint.child_run_ids) and status <> 'completed'
    )
    where run_id = checkpoint.run_id and step_id = checkpoint.step_id
        and task_index = checkpoint.task_index and name = checkpoint.name
    returning * into checkpoint;

    if checkpoint.remaining_runs = 0 then
        perform pgflowq.join_child_runs(checkpoint);
    else
        perform pgflowq.reset_runs(stopped);
        perform pgflowq.resume_runs(stopped);
    end if;
end
$$;
