-- Those of the runs whose lock another transaction holds. It takes the others' and never waits.
create or replace function pgflowq.busy_runs(run_ids uuid[])
returns uuid[]
language plpgsql security definer as $$
begin
    return array(
        select r.run_id from pgflowq.runs r
        where r.run_id = any (run_ids) and not exists (
            select from pgflowq.runs root
            where root.run_id = coalesce(r.root_run_id, r.run_id)
            for no key update skip locked
        )
    );
end
$$;
