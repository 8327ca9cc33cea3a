-- Resets what failed or was cancelled in stopped runs, for resume_runs to start again.
-- Completed and skipped steps stay, as do a map's completed items, except where they rest on a
-- signal that has been taken back.
create or replace function pgflowq.reset_runs(run_ids uuid[])
returns void
language plpgsql as $$
declare
    asked_again pgflowq.step_ref[] := pgflowq.steps_to_ask_again(run_ids);
    failure_steps pgflowq.step_ref[];
    reset_steps pgflowq.step_ref[];
    outdated pgflowq.task_ref[];
begin
    select array_agg((s.run_id, s.step_id)::pgflowq.step_ref) filter (where d.kind = 'failure'),
        array_agg((s.run_id, s.step_id)::pgflowq.step_ref) filter (where is_reset)
    into failure_steps, reset_steps
    from pgflowq.run_steps s,
        lateral (select * from pgflowq.steps where step_id = s.step_id offset 0) d,
        lateral (
            select d.kind = 'failure' or s.status in ('failed', 'cancelled')
                or (s.run_id, s.step_id) in (select * from unnest(asked_again)) as is_reset
        ) choice
    where s.run_id = any (run_ids);

    perform pgflowq.keep_events(run_ids, reset_steps);
    perform pgflowq.withdraw_tasks(failure_steps, 'skipped');
    perform pgflowq.forget_checkpoints(array(
        select (run_id, step_id, 0)::pgflowq.task_ref from unnest(failure_steps)
    ));
    perform pgflowq.reopen_checkpoints(array(
        select c from pgflowq.last_waits(reset_steps) c where status = 'failed'
    ));
    delete from pgflowq.run_steps s using unnest(failure_steps) f
    where s.run_id = any (array[f.run_id]) and s.step_id = f.step_id;

    -- A map's items that came from the old payload are of no use with the new one. An unfinished
    -- subflow or handler that followed it must not be resumed, since the new one may not lead there.
    if cardinality(asked_again) > 0 then
        with deleted as (
            delete from pgflowq.run_tasks t
            using unnest(reset_steps) r,
                lateral (select * from pgflowq.steps where step_id = r.step_id offset 0) d,
                unnest(d.depends_on) dependency
            where t.run_id = any (array[r.run_id]) and t.step_id = r.step_id
                and ((r.run_id, dependency) in (select * from unnest(asked_again))) is true
                and (dependency = d.source_step_id or t.status <> 'completed')
            returning (t.run_id, t.step_id, t.task_index)::pgflowq.task_ref as task
        )
        select array_agg(task) into outdated from deleted;
        perform pgflowq.forget_checkpoints(outdated);
        delete from pgflowq.failed_attempts a
        using unnest(reset_steps) r, lateral (select * from pgflowq.steps where step_id = r.step_id offset 0) d
        where a.run_id = any (array[r.run_id]) and a.step_id = r.step_id and d.kind = 'map'
            and ((r.run_id, d.source_step_id) in (select * from unnest(asked_again))) is true;
    end if;

    -- A subflow's task keeps its run, and with it the run's progress.
    delete from pgflowq.run_tasks t using unnest(reset_steps) r
    where t.run_id = any (array[r.run_id]) and t.step_id = r.step_id
        and t.status <> 'started' and (t.status <> 'completed' or t.input is null)
        and not exists (
            select from pgflowq.runs where run_id = t.child_run_id and status in ('failed', 'cancelled') offset 0
        );

    update pgflowq.run_steps s
    set status = 'created', output = null, error = null, traceback = null,
        skip_reason = null, cascades = false,
        started_at = null, started_event = null, finished_at = null, ended_event = null,
        remaining_deps = (select cardinality(depends_on) from pgflowq.steps where step_id = s.step_id)
    from unnest(reset_steps) r
    where s.run_id = any (array[r.run_id]) and s.step_id = r.step_id;

    update pgflowq.runs r
    set status = 'started', failed_step = null, error = null, traceback = null, not_before = null,
        finished_at = null, ended_event = null,
        retried_at = clock_timestamp(), started_event = nextval('pgflowq.event_ids'),
        remaining_branches = null
    where r.run_id = any (run_ids);
    perform pgflowq.index_runs(run_ids);
end
$$;
