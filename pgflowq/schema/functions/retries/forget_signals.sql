-- Takes back the signals that a failed step has refused, so that a retry of these runs waits for others.
-- With `ask_again`, it takes back every one that a failed step was given.
create or replace function pgflowq.forget_signals(root_ids uuid[], ask_again boolean)
returns void
language plpgsql as $$
declare
    answered pgflowq.checkpoints[];
begin
    delete from pgflowq.signals s using unnest(root_ids) root, pgflowq.signals_of_failed_steps(root) given
    where s.run_id = any (array[given.run_id]) and s.step_id = given.step_id and (given.is_refused or ask_again);
    if not ask_again then
        return;
    end if;

    answered := array(
        select c from pgflowq.last_waits(array(
            select (run_id, step_id)::pgflowq.step_ref from pgflowq.run_steps
            where status = 'failed' and run_id = any (pgflowq.with_descendants(root_ids))
        )) c
        where c.kind = 'signal'
    );
    perform pgflowq.reopen_checkpoints(answered);
    delete from pgflowq.checkpoint_signals s using unnest(answered) c
    where s.run_id = any (array[c.run_id]) and s.name = c.name;
end
$$;
