-- Outermost runs, with all their subflows and child runs.
create or replace function pgflowq.with_descendants(root_ids uuid[])
returns uuid[]
language plpgsql stable as $$
begin
    return root_ids || array(select run_id from pgflowq.runs where root_run_id = any (root_ids));
end
$$;
