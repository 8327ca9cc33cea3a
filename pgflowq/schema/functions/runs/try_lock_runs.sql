-- lock_runs for housekeeping, which must not wait for a caller's open transaction. Returns the
-- runs that it has locked. It does wait a moment, or a run that workers take turns at would
-- always be passed over.
create or replace function pgflowq.try_lock_runs(run_ids uuid[])
returns uuid[]
language plpgsql set lock_timeout = '200ms' as $$
begin
    perform pgflowq.lock_runs(run_ids);
    return run_ids;
exception when lock_not_available then
    return array(select unnest(run_ids) except select unnest(pgflowq.busy_runs(run_ids)));
end
$$;
