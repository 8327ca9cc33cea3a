-- Starts a workflow's run for each tick in `slots` that has none yet, and returns the run of every
-- tick, in order. `run` holds fields of pgflowq.new_run. Each run's idempotency key names its tick,
-- so a backfill and the scheduler cannot both start it.
--
-- Unless `may_merge`, it refuses ticks that `unique_by` or `debounce` would answer with another run.
create or replace function pgflowq.start_slots(run jsonb, slots timestamptz[], may_merge boolean default false)
returns uuid[]
language plpgsql security definer as $$
declare
    run_ids uuid[];
    merged_tick timestamptz;
begin
    if cardinality(slots) = 0 then
        return '{}';
    end if;
    select pgflowq.start_runs_returning_ids(jsonb_agg(jsonb_build_object(
        'run_id', pgflowq.new_run_id(), 'scheduled_for', tick,
        'idempotency_key', concat_ws(
            ':', 'workflow', run ->> 'workflow_name',
            to_char(tick at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US')
        )
    )), run)
    into run_ids from unnest(slots) tick;

    select min(tick) into merged_tick from unnest(slots, run_ids) as t (tick, run_id)
    where not may_merge and not pgflowq.is_run_of_tick(t.run_id, run ->> 'workflow_name', tick);
    if merged_tick is not null then
        raise exception 'The tick of workflow "%" at % would get no run of its own: its flow has unique_by or '
            'debounce, and another tick or start has the same key.',
            run ->> 'workflow_name', pgflowq.time_in_words(merged_tick)
            using errcode = 'PQ001', hint = 'Backfill one tick at a time, each once the run before it has ended. '
                'Or give the flow ordered_by instead, which runs them all in turn.';
    end if;
    return run_ids;
end
$$;
