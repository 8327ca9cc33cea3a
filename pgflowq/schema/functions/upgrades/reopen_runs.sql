-- A call of the released retry_run that has waited for a migration goes on with its old body, which ends here.
create or replace function pgflowq.reopen_runs(run_ids uuid[])
returns void
language plpgsql as $$
begin
    perform pgflowq.reset_runs(run_ids);
    perform pgflowq.resume_runs(run_ids);
end
$$;
