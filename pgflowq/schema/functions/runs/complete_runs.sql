-- Completes the runs whose last steps have ended. Returns the runs that may be subflows which have
-- just ended: completed here, or stopped by a failed step.
--
-- A step that another waits for alone cannot be the last, so only the others are counted, and a
-- link of a chain does not write to its run. A run that has no count has a row for every step.
create or replace function pgflowq.complete_runs(ended pgflowq.ended_step[])
returns uuid[]
language plpgsql as $$
declare
    branch_ends pgflowq.step_ref[];
    completed uuid[];
    subflow_runs uuid[];
    with_retention uuid[];
    with_keys uuid[];
begin
    select array_agg((run_id, step_id)::pgflowq.step_ref) filter (where sole_dependents = '{}'),
        array_agg(run_id) filter (where status = 'failed')
    into branch_ends, subflow_runs
    from unnest(ended);
    if branch_ends is null then
        return subflow_runs;
    end if;

    with counted as (
        update pgflowq.runs r
        set (remaining_branches, status, finished_at, ended_event, output) = (
            select remaining, case remaining when 0 then 'completed' else 'started' end,
                case remaining when 0 then clock_timestamp() end,
                case remaining when 0 then nextval('pgflowq.event_ids') end,
                case remaining when 0 then (
                    select coalesce(jsonb_object_agg(d.step_name, s.output), '{}')
                    from pgflowq.steps d, lateral (
                        select output from pgflowq.run_steps
                        where run_id = r.run_id and step_id = d.step_id and status = 'completed'
                        offset 0
                    ) s
                    where d.version_id = r.version_id and d.is_leaf
                ) end
            from (
                select coalesce(r.remaining_branches - e.steps, (
                    select count(*) from pgflowq.run_steps s
                    where s.run_id = r.run_id and s.finished_at is null and (
                        select sole_dependents = '{}' from pgflowq.steps where step_id = s.step_id
                    )
                ))
                offset 0
            ) counting (remaining)
        )
        from (select run_id, count(step_id) as steps from unnest(branch_ends) group by run_id) e
        where r.run_id = any (array[e.run_id]) and r.finished_at is null
        returning r.run_id, r.remaining_branches, r.parent_run_id, r.retention,
            r.key_fields is not null as has_keys
    )
    select array_agg(run_id),
        subflow_runs || array_agg(run_id) filter (where parent_run_id is not null),
        array_agg(run_id) filter (where retention is not null), array_agg(run_id) filter (where has_keys)
    into completed, subflow_runs, with_retention, with_keys
    from counted where remaining_branches = 0;

    if with_keys is not null then
        perform pgflowq.release_keys(with_keys);
    end if;
    if with_retention is not null then
        perform pgflowq.schedule_deletions(with_retention);
    end if;
    if completed is not null then
        delete from pgflowq.run_index where run_id = any (completed);
        perform pgflowq.notify_at_commit('pgflowq_runs');
    end if;
    return subflow_runs;
end
$$;
