-- Cancels a run. Returns false, and changes nothing, if it had already ended.
create or replace function pgflowq.cancel_run(run_id uuid)
returns boolean
language plpgsql security definer as $$
begin
    if (pgflowq.locked_run(run_id)).status <> 'started' then
        return false;
    end if;
    perform pgflowq.stop_runs(array[(run_id, 'cancelled', null, null, null)::pgflowq.run_stop]);
    perform pgflowq.advance_runs(pgflowq.report_to_parents(array[run_id]));
    return true;
end
$$;
