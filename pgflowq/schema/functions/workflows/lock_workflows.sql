-- Whoever changes definitions holds this lock. A firing takes only its workflow's row.
create or replace function pgflowq.lock_workflows()
returns void
language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtextextended('pgflowq.workflows', 0));
end
$$;
