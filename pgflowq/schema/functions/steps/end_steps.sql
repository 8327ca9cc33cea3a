-- Records the endings of steps that are still open, and returns those steps. The tasks of a step
-- that did not complete are withdrawn, and a failed step stops its run.
create or replace function pgflowq.end_steps(
    endings pgflowq.step_ending[], embedded pgflowq.ended_claim[]
)
returns pgflowq.ended_step[]
language plpgsql as $$
declare
    ended pgflowq.ended_step[];
    joined pgflowq.step_ref[];
    skipped pgflowq.step_ref[];
    failed pgflowq.step_ref[];
    stops pgflowq.run_stop[];
begin
    with ending as materialized (
        select e.*, d.step_name, d.sole_dependents, d.shared_dependents,
            e.status = 'completed' and d.feeds_map and jsonb_typeof(e.output) <> 'array' as is_no_array
        from (
            select *, null::uuid as worker_id, null::timestamptz as claimed_at from unnest(endings)
            union all
            select run_id, step_id, 'completed', output, null, null, null, false, worker_id, claimed_at
            from unnest(embedded)
        ) e, lateral (
            select step_name, feeds_map, sole_dependents, shared_dependents
            from pgflowq.steps where step_id = e.step_id offset 0
        ) d
    ),
    recorded as (
        update pgflowq.run_steps s
        set status = case when e.is_no_array then 'failed' else e.status end,
            error = case
                when e.is_no_array then format(
                    'a map needs an array from it, and it returned %s', jsonb_typeof(e.output)
                )
                else e.error
            end,
            output = e.output, traceback = e.traceback,
            skip_reason = e.skip_reason, cascades = e.cascades, expires_at = null,
            worker_id = e.worker_id, claimed_at = e.claimed_at,
            finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
        from ending e
        where s.run_id = any (array[e.run_id]) and s.step_id = e.step_id and s.finished_at is null
        returning s.run_id, s.step_id, e.step_name, s.status, s.cascades, s.error, s.traceback,
            s.total_tasks is not null as is_map, e.sole_dependents, e.shared_dependents
    )
    select
        array_agg(
            (run_id, step_id, status, cascades, sole_dependents, shared_dependents)
            ::pgflowq.ended_step
        ),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where is_map and status = 'completed'),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where is_map and status = 'skipped'),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where is_map and status = 'failed'),
        array_agg((run_id, 'failed', step_name, error, traceback)::pgflowq.run_stop)
            filter (where status = 'failed')
    into ended, joined, skipped, failed, stops
    from recorded;

    if joined is not null then
        perform pgflowq.pack_items(joined);
    end if;
    if skipped is not null then
        perform pgflowq.withdraw_tasks(skipped, 'skipped');
    end if;
    if failed is not null then
        perform pgflowq.withdraw_tasks(failed, 'cancelled');
    end if;
    if stops is not null then
        perform pgflowq.stop_runs(stops);
    end if;
    return coalesce(ended, '{}');
end
$$;
