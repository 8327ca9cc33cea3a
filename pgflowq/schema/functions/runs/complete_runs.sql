-- Counts ended steps off their runs, and completes the runs that have none left. Returns the
-- runs that may be subflows which have just ended: completed here, or stopped by a failed step.
create or replace function pgflowq.complete_runs(ended pgflowq.ended_step[])
returns uuid[]
language plpgsql as $$
declare
    any_completed boolean;
    subflow_runs uuid[];
begin
    with counted as (
        update pgflowq.runs r
        set remaining_steps = r.remaining_steps - e.steps,
            status = case r.remaining_steps when e.steps then 'completed' else 'started' end,
            finished_at = case r.remaining_steps when e.steps then clock_timestamp() end,
            ended_event = case r.remaining_steps when e.steps then nextval('pgflowq.event_ids') end,
            output = case r.remaining_steps when e.steps then (
                select coalesce(jsonb_object_agg(s.step_name, s.output), '{}')
                from pgflowq.step_states s
                where s.run_id = r.run_id and s.is_leaf and s.status = 'completed'
            ) end
        from (select run_id, count(step_id)::integer as steps from unnest(ended) group by run_id) e
        where r.run_id = any (array[e.run_id]) and r.finished_at is null
        returning r.run_id, r.remaining_steps, r.parent_run_id
    )
    select count(*) > 0, array_agg(run_id) filter (where parent_run_id is not null)
        || (select array_agg(run_id) from unnest(ended) where status = 'failed')
    into any_completed, subflow_runs
    from counted where remaining_steps = 0;

    if any_completed then
        perform pg_notify('pgflowq_runs', '');
    end if;
    return subflow_runs;
end
$$;
