-- Starts a workflow's run for each tick in `slots` that has none yet, and returns the run of every
-- tick, in order. `run` holds fields of pgflowq.new_run. Each run's idempotency key names its tick,
-- so a backfill and the scheduler cannot both start it.
create or replace function pgflowq.start_slots(run jsonb, slots timestamptz[])
returns uuid[]
language plpgsql security definer as $$
declare
    flow text := (
        select flow_name from pgflowq.flow_versions where version_id = (run -> 'version_id')::integer
    );
    keys text[] := array(
        select concat_ws(
            ':', 'workflow', run ->> 'workflow_name',
            to_char(tick at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US')
        )
        from unnest(slots) tick
    );
begin
    perform pgflowq.start_runs(jsonb_agg(jsonb_build_object(
        'run_id', pgflowq.new_run_id(), 'scheduled_for', tick, 'idempotency_key', key
    )), run)
    from unnest(slots, keys) as wanted (tick, key);

    -- The collation is that of the index on idempotency keys, which could not be used without it.
    return array(
        select (
            select run_id from pgflowq.runs
            where idempotency_key = key and flow_name collate "C" = flow
        )
        from unnest(keys) key
    );
end
$$;
