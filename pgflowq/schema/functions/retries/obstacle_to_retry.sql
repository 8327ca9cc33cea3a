-- Why a run's state allows no retry. The message is null if it does allow one.
-- `has_skipped_work` is null unless the retry is to take that up too.
create or replace function pgflowq.obstacle_to_retry(run pgflowq.runs, force boolean, has_skipped_work boolean)
returns pgflowq.refusal
language plpgsql stable as $$
declare
    obstacle record;
begin
    if run.status = 'completed' and not has_skipped_work then
        return (
            run.run_id, format('Run %s has completed, and skipped nothing for failing.', run.run_id), null::text
        );
    elsif run.status = 'started' or run.status = 'completed' and has_skipped_work is null then
        return (run.run_id, format(
            'Run %s is %s, and only a failed or cancelled run can be retried.', run.run_id, run.status
        ), null::text);
    elsif run.root_run_id is not null then
        return (run.run_id, format('Run %s is a subflow.', run.run_id), case
            when pgflowq.is_resumed_by_retry(run.run_id) then format('Retry run %s.', run.root_run_id)
            when run.parent_checkpoint is null then format(
                'Its parent went on without it. Retry run %s with skipped=True (--skipped).', run.root_run_id
            )
            else format(
                'Its parent went on without it, so no retry takes it up. '
                'To do its work, start the flow "%s" with this run''s input.', run.flow_name
            )
        end);
    end if;

    select s.run_id, d.step_name, d.kind into obstacle
    from pgflowq.run_steps s,
        lateral (select kind, step_name from pgflowq.steps where step_id = s.step_id offset 0) d
    where s.run_id = any (pgflowq.with_descendants(array[run.run_id]))
        and case d.kind when 'failure' then not force else exists (
            select from pgflowq.run_tasks t
            where t.run_id = s.run_id and t.step_id = s.step_id and t.status = 'started'
            offset 0
        ) end
    order by d.kind = 'failure'
    limit 1;
    if obstacle.kind = 'failure' then
        return (run.run_id, format(
            'The failure handler "%s" of run %s has been started, and may have undone completed steps.',
            obstacle.step_name, obstacle.run_id
        ), 'Retry with force=True (--force) to go on regardless.'::text);
    elsif found then
        return (run.run_id, format(
            'The uninterruptible step "%s" of run %s is still running.', obstacle.step_name, obstacle.run_id
        ), 'Retry when it has finished.'::text);
    end if;
    return null;
end
$$;
