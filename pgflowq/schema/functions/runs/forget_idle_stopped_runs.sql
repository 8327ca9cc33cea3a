-- Takes runs off pgflowq.stopped_runs_with_tasks, up to a number, once their tasks have ended.
create or replace function pgflowq.forget_idle_stopped_runs(batch_size integer)
returns void
language plpgsql as $$
declare
    idle uuid[] := array(
        select run_id from pgflowq.stopped_runs_with_tasks r
        where not exists (
            select from pgflowq.run_tasks where run_id = r.run_id and finished_at is null offset 0
        )
        limit batch_size
    );
    busy uuid[] := pgflowq.busy_runs(idle);
begin
    -- The second look is under the runs' locks: one may have been retried and stopped again.
    delete from pgflowq.stopped_runs_with_tasks r
    where run_id = any (idle) and run_id <> all (busy) and not exists (
        select from pgflowq.run_tasks where run_id = r.run_id and finished_at is null offset 0
    );
end
$$;
