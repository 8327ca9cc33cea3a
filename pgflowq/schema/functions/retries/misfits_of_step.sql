-- What a failed step was given and could not take, named as in `failed_attempts.misfits`. For a step that runs
-- subflows, that is `item` if one of them failed because it could not take its input.
create or replace function pgflowq.misfits_of_step(step pgflowq.run_steps)
returns text[]
language plpgsql stable as $$
begin
    return array(
        select unnest(misfits) from pgflowq.failed_attempts
        where run_id = step.run_id and step_id = step.step_id and failed_at >= step.started_at
        union
        select 'item'
        from pgflowq.run_tasks t,
            lateral (select s from pgflowq.run_steps s where run_id = t.child_run_id and status = 'failed' offset 0) child,
            lateral (select source_step_id from pgflowq.steps where step_id = (child.s).step_id offset 0) d,
            unnest(pgflowq.misfits_of_step(child.s)) misfit
        where t.run_id = step.run_id and t.step_id = step.step_id and t.status = 'failed'
            and (misfit = 'input' or misfit = 'item' and d.source_step_id is null)
    );
end
$$;
