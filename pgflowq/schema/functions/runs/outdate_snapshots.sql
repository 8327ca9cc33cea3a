-- Gives the outermost runs of these a new row version, so that a caller whose snapshot is older gets a
-- serialization failure from lock_runs. The caller holds the runs' locks.
--
-- Under REPEATABLE READ, a signal, a cancel or a retry fails by itself at any row that both it and a later
-- transaction write. So this is only for what it would read and not write: a wait that has begun, a signal that
-- has come, and a task of a stopped run. It would otherwise store a signal beside a wait that it never ends.
create or replace function pgflowq.outdate_snapshots(run_ids uuid[])
returns void
language plpgsql as $$
begin
    update pgflowq.runs set status = status where run_id = any (pgflowq.outermost_runs(run_ids));
end
$$;
