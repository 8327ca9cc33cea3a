-- The limits that hold for a step of a run. They may not be those of the run's version: see limiting_step.
create or replace function pgflowq.limits_in_force(run uuid, step integer)
returns setof pgflowq.step_limits
language plpgsql stable security definer as $$
begin
    return query
    select * from pgflowq.step_limits
    where step_id = (select pgflowq.limiting_step(step, pgflowq.lane_of_embedded_task(run, step)));
end
$$;
