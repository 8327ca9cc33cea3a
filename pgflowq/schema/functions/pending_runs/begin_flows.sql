-- begin_runs for runs whose task is not embedded in them.
--
-- This happens inside a claim, so an error such as a timeout on a wide map must not get out: it would
-- stop every claim from then on. The runs are tried again one by one, and one that errs alone fails.
create or replace function pgflowq.begin_flows(run_ids uuid[], is_second_try boolean)
returns void
language plpgsql as $$
declare
    retried uuid[] := array(
        select run_id from pgflowq.runs where run_id = any (run_ids) and retried_at is not null
    );
    put_back pgflowq.keyed_runs[];
begin
    perform pgflowq.advance_runs(ready => array(
        select (r.run_id, step_id)::pgflowq.step_ref
        from pgflowq.runs r,
            unnest((select first_steps from pgflowq.flow_versions where version_id = r.version_id)) step_id
        where r.run_id = any (run_ids) and r.retried_at is null
    ));
    if retried <> '{}' then
        perform pgflowq.resume_runs(retried);
    end if;
    perform pgflowq.notify_at_commit('pgflowq_steps');
exception when query_canceled or others then
    if is_second_try then
        perform pgflowq.stop_runs(array_agg(
            (run_id, 'failed', flow_name, 'PostgreSQL refused to begin it: ' || sqlerrm, null)::pgflowq.run_stop
        ))
        from pgflowq.runs where run_id = any (run_ids);
    else
        with updated as (
            update pgflowq.keyed_runs k set place = 1, begins_alone = true
            where run_id = any (run_ids) returning k
        )
        select array_agg(k) into put_back from updated;
        perform pgflowq.add_run_turns(put_back);
    end if;
end
$$;
