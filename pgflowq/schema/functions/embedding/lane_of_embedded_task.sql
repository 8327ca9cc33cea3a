-- The lane of a task that has no row in which to keep it.
create or replace function pgflowq.lane_of_embedded_task(run uuid, step integer)
returns text
language plpgsql stable as $$
begin
    return (
        select pgflowq.lane_with_keys(
            pgflowq.task_lane(priority, step, null, pinned_commit, environment),
            (select lane_keys from pgflowq.steps where step_id = step), key_fields
        )
        from pgflowq.runs where run_id = run
    );
end
$$;
