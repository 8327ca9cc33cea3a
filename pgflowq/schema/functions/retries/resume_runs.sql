-- Starts again what reset_runs has reset in these runs, and then in their subflows.
create or replace function pgflowq.resume_runs(run_ids uuid[])
returns void
language plpgsql as $$
declare
    resolved constant pgflowq.ended_step[] := array(
        select (s.run_id, s.step_id, s.status, s.cascades, d.sole_dependents, d.shared_dependents)
            ::pgflowq.ended_step
        from pgflowq.run_steps s,
            lateral (select * from pgflowq.steps where step_id = s.step_id offset 0) d
        where s.run_id = any (run_ids) and s.status in ('completed', 'skipped')
    );
    children uuid[];
    ready pgflowq.step_ref[];
    endings pgflowq.step_ending[];
begin
    with resumed as (
        update pgflowq.run_tasks t
        set status = 'started', token = nextval('pgflowq.claim_tokens'), attempts = 0,
            error = null, traceback = null, finished_at = null
        from (
            select run_id, step_id from pgflowq.run_steps
            where run_id = any (run_ids) and status = 'created' offset 0
        ) r
        where t.run_id = any (array[r.run_id]) and t.step_id = r.step_id
            and (select status from pgflowq.runs where run_id = t.child_run_id)
                in ('failed', 'cancelled')
        returning t.child_run_id
    )
    select array_agg(child_run_id) into children from resumed;

    -- Spared handlers may have finished every step after the run stopped.
    perform pgflowq.advance_runs(pgflowq.report_to_parents(pgflowq.complete_runs(array(
        select (unnest(run_ids), null, null, null, '{}', null)::pgflowq.ended_step
    ))));

    -- The steps that stay release their dependents once more, as when they first ended.
    select * into ready, endings from pgflowq.release_dependents(resolved);
    perform pgflowq.advance_runs(endings, ready || array(
        select (run_id, step_id)::pgflowq.step_ref from pgflowq.run_steps s
        where run_id = any (run_ids) and status = 'created'
            and (select depends_on from pgflowq.steps where step_id = s.step_id) = '{}'
    ));

    -- A run that has stopped again by now has withdrawn these tasks.
    children := array(
        select child.run_id from pgflowq.runs child
        where child.run_id = any (children) and 'started' = (
            select status from pgflowq.run_tasks
            where run_id = child.parent_run_id and step_id = child.parent_step_id
                and task_index = child.parent_task_index
        )
    );
    if cardinality(children) > 0 then
        perform pgflowq.reset_runs(children);
        perform pgflowq.resume_runs(children);
    end if;
end
$$;
