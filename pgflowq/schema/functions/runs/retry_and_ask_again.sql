-- Retries a run, which then waits for new signals in place of those that a failed step was given.
create or replace function pgflowq.retry_and_ask_again(run_id uuid, force boolean default false)
returns void
language plpgsql security definer as $$
declare
    run pgflowq.runs := pgflowq.locked_run(run_id);
begin
    delete from pgflowq.signals s using pgflowq.signals_of_failed_steps(run.run_id) given
    where s.run_id = any (array[given.run_id]) and s.step_id = given.step_id;
    perform pgflowq.retry_run(run.run_id, force);
end
$$;
