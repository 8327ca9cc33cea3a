-- Records how a checkpoint of the kind `runs` has ended. The `result` of one that has failed describes the
-- run that stopped, or is an object whose `refusal` says which limit it passed.
create or replace function pgflowq.end_child_runs(checkpoint pgflowq.checkpoints, new_status text, result json)
returns void
language plpgsql as $$
begin
    update pgflowq.checkpoints set status = new_status, value = result, finished_at = clock_timestamp()
    where run_id = checkpoint.run_id and step_id = checkpoint.step_id
        and task_index = checkpoint.task_index and name = checkpoint.name;
end
$$;
