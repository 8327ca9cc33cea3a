-- Whoever changes a run holds this lock first, then its tasks', then their messages'. A subflow
-- is locked through its root, since changes travel both up and down a family.
create or replace function pgflowq.lock_runs(run_ids uuid[])
returns void
language plpgsql as $$
begin
    perform from pgflowq.runs
    where run_id = any (array(
        select coalesce(root_run_id, run_id) from pgflowq.runs where run_id = any (run_ids)
    ))
    order by run_id
    for no key update;
end
$$;
