-- The outermost run of each of these, which for most is the run itself.
create or replace function pgflowq.outermost_runs(run_ids uuid[])
returns uuid[]
language plpgsql stable as $$
begin
    return array(select distinct coalesce(root_run_id, run_id) from pgflowq.runs where run_id = any (run_ids));
end
$$;
