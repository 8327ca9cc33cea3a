-- Locks one run and returns it as it then stands.
--
-- A transaction with one snapshot would not see the steps and waits that began after it, and PostgreSQL would
-- raise no conflict. A signal would then be stored beside a wait that it never ends.
create or replace function pgflowq.locked_run(wanted uuid)
returns pgflowq.runs
language plpgsql as $$
declare
    run pgflowq.runs;
begin
    perform pgflowq.lock_runs(array[wanted]);
    select * into run from pgflowq.runs where run_id = wanted;
    if not found then
        raise exception 'No run has the id %.', wanted using errcode = 'PQ003';
    end if;
    if current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
        raise exception 'A run cannot be signalled, cancelled or retried under %.',
            upper(current_setting('transaction_isolation'))
            using errcode = 'invalid_transaction_state', hint = 'Use READ COMMITTED, or do it after the commit.';
    end if;
    return run;
end
$$;
