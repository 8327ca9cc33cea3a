-- retry_runs for one run, which must exist. It returns no row if it has retried the run.
create or replace function pgflowq.try_to_retry(run_id uuid, options jsonb)
returns setof pgflowq.refusal
language plpgsql security definer as $$
begin
    perform pgflowq.locked_run(run_id);
    return query select * from pgflowq.retry_runs(array[run_id], options);
end
$$;
