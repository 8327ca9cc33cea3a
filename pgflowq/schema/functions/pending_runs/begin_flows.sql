-- begin_runs for runs whose task is not embedded in them. Of a stopped run, only the failure handler begins.
--
-- This happens inside a claim, so an error such as a timeout on a wide map must not get out: it would
-- stop every claim from then on. The runs go back to the front of their lanes, to be tried again. One
-- fails only if PostgreSQL refuses its own data.
create or replace function pgflowq.begin_flows(run_ids uuid[], is_alone boolean)
returns void
language plpgsql set lock_timeout = '200ms' as $$
declare
    began_at constant timestamptz := clock_timestamp();
    retried constant uuid[] := array(
        select run_id from pgflowq.runs where run_id = any (run_ids) and finished_at is null and retried_at is not null
    );
    stopped constant uuid[] := array(
        select run_id from pgflowq.runs where run_id = any (run_ids) and finished_at is not null
    );
    is_about_data boolean;
    lanes text[];
begin
    perform pgflowq.advance_runs(ready => array(
        select (r.run_id, step_id)::pgflowq.step_ref
        from pgflowq.runs r,
            unnest((select first_steps from pgflowq.flow_versions where version_id = r.version_id)) step_id
        where r.run_id = any (run_ids) and r.finished_at is null and r.retried_at is null
    ));
    if retried <> '{}' then
        perform pgflowq.resume_runs(retried);
    end if;
    if stopped <> '{}' then
        perform pgflowq.start_failure_steps(stopped);
        perform pgflowq.release_keys(stopped);
    end if;
    perform pgflowq.notify_at_commit('pgflowq_steps');
exception when query_canceled or others then
    -- A bad value, one past a limit of PostgreSQL's or of ours, or an allocation that is too large.
    is_about_data := sqlstate ~ '^(22|54|PQ002|XX000)';
    if is_about_data and is_alone then
        perform pgflowq.stop_runs(array_agg(
            (run_id, 'failed', flow_name, 'PostgreSQL refused to begin it: ' || sqlerrm, null)::pgflowq.run_stop
        ))
        from pgflowq.runs where run_id = any (run_ids);
        return;
    end if;

    with put_back as (
        update pgflowq.keyed_runs
        -- Only these errors can be one run's doing. A lock would be waited for once for each run.
        set place = 1, error = sqlerrm, begins_alone = is_alone or is_about_data or sqlstate = '57014'
        where run_id = any (run_ids) returning lane
    )
    select array_agg(lane) into lanes from put_back;
    -- Tries that keep failing get a tenth of the time at most.
    perform pgflowq.add_turns('', lanes, array_fill(
        clock_timestamp() + greatest('1s', 10 * (clock_timestamp() - began_at)), array[cardinality(lanes)]
    ));
end
$$;
