-- Refuses a workflow's run if its ticks would, for its labels or keys. `run` holds fields of pgflowq.new_run.
create or replace function pgflowq.check_tick(run jsonb)
returns void
language plpgsql security definer as $$
declare
    tick pgflowq.new_run := jsonb_populate_record(null::pgflowq.new_run, run);
begin
    tick.labels := pgflowq.checked_labels(tick.labels);
    perform pgflowq.with_checked_keys(
        array[tick], (select run_keys from pgflowq.steps where version_id = tick.version_id limit 1)
    );
end
$$;
