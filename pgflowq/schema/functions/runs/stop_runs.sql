-- Fails or cancels runs, with everything unfinished in them. A finished run is left as it is.
-- If a subflow stops while its parent goes on, the caller must report it to that parent.
create or replace function pgflowq.stop_runs(stops pgflowq.run_stop[])
returns void
language plpgsql as $$
declare
    run_ids uuid[] := array(
        select run_id from pgflowq.runs
        where run_id = any (array(select run_id from unnest(stops))) and finished_at is null
    );
    steps pgflowq.step_ref[];
begin
    if cardinality(run_ids) = 0 then
        return;
    end if;
    steps := array(
        select (r.run_id, d.step_id)::pgflowq.step_ref
        from pgflowq.runs r, lateral (
            select step_id from pgflowq.steps
            where version_id = r.version_id and kind <> 'failure' offset 0
        ) d
        where r.run_id = any (run_ids)
    );
    perform pgflowq.separate_tasks(steps);
    perform pgflowq.store_steps(steps);
    perform pgflowq.withdraw_tasks(
        array(
            select (run_id, step_id)::pgflowq.step_ref from pgflowq.run_steps
            where run_id = any (run_ids) and status in ('started', 'failed')
        ),
        'cancelled'
    );
    perform pgflowq.cancel_idle_steps(run_ids);

    update pgflowq.runs r
    set status = s.status, failed_step = s.failed_step, error = s.error, traceback = s.traceback,
        finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
    from unnest(stops) s
    where r.run_id = any (array[s.run_id]) and r.finished_at is null;

    perform pgflowq.index_runs(run_ids);
    perform pgflowq.start_failure_steps(run_ids);
    perform pgflowq.release_keys(pgflowq.outermost_runs(run_ids));
    perform pgflowq.notify_at_commit('pgflowq_runs');
end
$$;
