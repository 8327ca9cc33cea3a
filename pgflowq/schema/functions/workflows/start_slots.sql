-- Starts a workflow's run for each tick in `slots` that has none yet, and returns the run of every
-- tick, in order. `run` holds fields of pgflowq.new_run. Each run's idempotency key names its tick,
-- so a backfill and the scheduler cannot both start it.
create or replace function pgflowq.start_slots(run jsonb, slots timestamptz[])
returns uuid[]
language plpgsql security definer as $$
begin
    return coalesce(
        (
            select pgflowq.start_runs_returning_ids(jsonb_agg(jsonb_build_object(
                'run_id', pgflowq.new_run_id(), 'scheduled_for', tick,
                'idempotency_key', concat_ws(
                    ':', 'workflow', run ->> 'workflow_name',
                    to_char(tick at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US')
                )
            )), run)
            from unnest(slots) tick
        ),
        '{}'
    );
end
$$;
