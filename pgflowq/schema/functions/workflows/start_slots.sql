-- Starts a workflow's run for each slot that has none, and returns every slot's run in order.
-- `run` has fields of pgflowq.new_run.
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
            to_char(slot at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US')
        )
        from unnest(slots) slot
    );
begin
    perform pgflowq.start_runs(jsonb_agg(jsonb_build_object(
        'run_id', pgflowq.new_run_id(), 'scheduled_for', slot, 'idempotency_key', key
    )), run)
    from unnest(slots, keys) as wanted (slot, key);

    return array(
        select (
            select run_id from pgflowq.runs
            where idempotency_key = key and flow_name collate "C" = flow
        )
        from unnest(keys) key
    );
end
$$;
