-- Retries a run, which then waits for new signals in place of those that a failed step was given.
create or replace function pgflowq.retry_and_ask_again(run_id uuid, force boolean default false)
returns void
language plpgsql security definer as $$
declare
    run pgflowq.runs := pgflowq.locked_run(run_id);
    answered constant pgflowq.checkpoints[] := array(
        select c from pgflowq.last_waits(array(
            select (s.run_id, s.step_id)::pgflowq.step_ref from pgflowq.run_steps s
            where s.status = 'failed' and s.run_id = any (
                run.run_id || array(select r.run_id from pgflowq.runs r where r.root_run_id = run.run_id)
            )
        )) c
        where c.kind = 'signal'
    );
begin
    perform pgflowq.reopen_checkpoints(answered);
    delete from pgflowq.checkpoint_signals s using unnest(answered) c
    where s.run_id = any (array[c.run_id]) and s.name = c.name;
    delete from pgflowq.signals s using pgflowq.signals_of_failed_steps(run.run_id) given
    where s.run_id = any (array[given.run_id]) and s.step_id = given.step_id;
    perform pgflowq.retry_run(run.run_id, force);
end
$$;
