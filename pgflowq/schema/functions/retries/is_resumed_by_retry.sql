-- Whether a retry of the outermost run takes up a stopped subflow. It does not if a run on the way
-- there went on without the subflow, as when_exhausted and when_item_exhausted can let it.
create or replace function pgflowq.is_resumed_by_retry(subflow uuid)
returns boolean
language plpgsql stable security definer as $$
declare
    run pgflowq.runs := (select r from pgflowq.runs r where run_id = subflow);
begin
    while run.parent_run_id is not null loop
        if not exists (
            select from pgflowq.run_steps s join pgflowq.run_tasks t using (run_id, step_id)
            where s.run_id = run.parent_run_id and s.step_id = run.parent_step_id
                and t.task_index = run.parent_task_index and s.status in ('failed', 'cancelled')
                and (t.child_run_id = run.run_id or run.parent_checkpoint in (
                    select name from pgflowq.checkpoints
                    where run_id = t.run_id and step_id = t.step_id and task_index = t.task_index
                        and status = 'cancelled'
                    union all
                    select name from pgflowq.last_waits(array[(t.run_id, t.step_id)::pgflowq.step_ref])
                    where task_index = t.task_index
                ))
        ) then
            return false;
        end if;
        select * into run from pgflowq.runs where run_id = run.parent_run_id;
    end loop;
    return true;
end
$$;
