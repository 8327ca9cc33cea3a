-- The id of the step whose limits hold for the tasks in one of a step's lanes. That is the step itself,
-- unless the newest code that serves the lane gives it other limits.
create or replace function pgflowq.limiting_step(step integer, lane text)
returns integer
language plpgsql stable as $$
begin
    if not exists (select from pgflowq.changed_limits where step_id = step) then
        return step;
    end if;
    return coalesce((
        select (
            select coalesce(own_step_ids -> pgflowq.attribute_of_lane(lane, 'environment'), own_step_ids -> '')::integer
            from pgflowq.changed_limits where step_id = step and worker_id = w.worker_id
        )
        from pgflowq.ranked_workers w
        where step = any (w.step_ids) and pgflowq.can_serve_lane(
            split_part(lane, E'\t', -1), jsonb_build_object(step, true), w.git_commit, w.pinned_only, w.environment
        )
        order by w.rank
        limit 1
    ), step);
end
$$;
