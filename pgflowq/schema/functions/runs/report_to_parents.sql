-- Reports the end of subflows' runs as the outcome of the tasks that they belong to, and
-- returns the endings of the parents' steps that follow. A handler's child runs report to their
-- checkpoints instead.
create or replace function pgflowq.report_to_parents(run_ids uuid[])
returns pgflowq.step_ending[]
language plpgsql as $$
declare
    reports pgflowq.report[] := array(
        select (
            t.run_id, t.step_id, t.task_index, t.token,
            case r.status when 'completed' then 'completed' else 'fatal' end,
            r.output,
            case r.status
                when 'failed' then
                    format('subflow "%s" failed at "%s": %s', r.flow_name, r.failed_step, r.error)
                when 'cancelled' then format('subflow "%s" was cancelled', r.flow_name)
            end,
            r.traceback, null, false, null, null
        )::pgflowq.report
        from pgflowq.runs r, lateral (
            select * from pgflowq.run_tasks
            where run_id = r.parent_run_id and step_id = r.parent_step_id
                and task_index = r.parent_task_index and status = 'started' and child_run_id = r.run_id
            offset 0
        ) t
        where r.run_id = any (run_ids) and r.finished_at is not null
    );
begin
    perform pgflowq.report_to_checkpoints(run_ids);
    if cardinality(reports) = 0 then
        return '{}';
    end if;
    return (pgflowq.record_in_task_rows(reports)).endings;
end
$$;
