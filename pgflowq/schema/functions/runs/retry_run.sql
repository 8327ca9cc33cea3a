-- Takes up a failed or cancelled run where it stopped. A signal that a step refused is forgotten,
-- so that the run waits for another.
create or replace function pgflowq.retry_run(run_id uuid, force boolean default false)
returns void
language plpgsql security definer as $$
declare
    run pgflowq.runs := pgflowq.locked_run(run_id);
    family uuid[];
    obstacle record;
begin
    if run.status not in ('failed', 'cancelled') then
        raise exception 'Run % is %, and only a failed or cancelled run can be retried.',
            run.run_id, run.status using errcode = 'PQ004';
    end if;
    if run.root_run_id is not null then
        raise exception 'Run % is a subflow.', run.run_id using errcode = 'PQ004', hint = case
            when pgflowq.is_resumed_by_retry(run.run_id) then
                format('Retry run %s.', run.root_run_id)
            else format(
                'Its parent went on without it, so no retry takes it up. '
                'To do its work, start the flow "%s" with this run''s input.', run.flow_name
            )
        end;
    end if;

    family := run.run_id || array(
        select r.run_id from pgflowq.runs r where r.root_run_id = run.run_id
    );
    select s.run_id, d.step_name, d.kind into obstacle
    from pgflowq.run_steps s,
        lateral (select kind, step_name from pgflowq.steps where step_id = s.step_id offset 0) d
    where s.run_id = any (family)
        and case d.kind when 'failure' then not force else exists (
            select from pgflowq.run_tasks t
            where t.run_id = s.run_id and t.step_id = s.step_id and t.status = 'started'
            offset 0
        ) end
    order by d.kind = 'failure'
    limit 1;
    if obstacle.kind = 'failure' then
        raise exception 'The failure handler "%" of run % has been started, and may have undone completed steps.',
            obstacle.step_name, obstacle.run_id
            using errcode = 'PQ004', hint = 'Retry with force=True (--force) to go on regardless.';
    elsif found then
        raise exception 'The uninterruptible step "%" of run % is still running.',
            obstacle.step_name, obstacle.run_id
            using errcode = 'PQ004', hint = 'Retry when it has finished.';
    end if;

    delete from pgflowq.signals s using pgflowq.signals_of_failed_steps(run.run_id) given
    where s.run_id = any (array[given.run_id]) and s.step_id = given.step_id and given.is_refused;
    perform pgflowq.reset_runs(array[run.run_id]);
    if not pgflowq.rejoin_keys(run) then
        perform pgflowq.resume_runs(array[run.run_id]);
    end if;
    perform pgflowq.notify_at_commit('pgflowq_runs');
end
$$;
