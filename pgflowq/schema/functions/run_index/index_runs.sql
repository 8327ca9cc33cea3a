-- Writes the present status of runs into pgflowq.run_index. The caller holds their locks.
create or replace function pgflowq.index_runs(run_ids uuid[])
returns void
language plpgsql as $$
begin
    insert into pgflowq.run_index
    select run_id, status, flow_name, workflow_name, finished_at from pgflowq.runs
    where run_id = any (run_ids) and status <> 'completed'
    on conflict (run_id) do update set status = excluded.status, finished_at = excluded.finished_at;
end
$$;
