-- Returns the commit that an unfinished run is pinned to if no serving worker runs it, else null.
create or replace function pgflowq.awaited_commit(run uuid)
returns text
language plpgsql stable security definer as $$
begin
    return (
        select r.pinned_commit from pgflowq.runs r
        where r.run_id = run and r.finished_at is null and not exists (
            select from pgflowq.serving_workers w where w.git_commit = r.pinned_commit
        )
    );
end
$$;
