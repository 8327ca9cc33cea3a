-- Takes the lock that every change to workflow definitions holds until it commits. Firing does not
-- need it, because a firing locks only its own workflow's row.
create or replace function pgflowq.lock_workflows()
returns void
language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtextextended('pgflowq.workflows', 0));
end
$$;
