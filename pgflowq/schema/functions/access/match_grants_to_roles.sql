-- Brings the table of grants in line with the server's roles, and forgets those that are gone.
--
-- A role is followed by its id, so it keeps its access when it is renamed, and a new role does not
-- inherit that of a dropped namesake. A restored database has only the name to go by.
create or replace function pgflowq.match_grants_to_roles()
returns void
language plpgsql as $$
declare
    matched pgflowq.grants[];
begin
    -- Two transactions that change one object's privileges do not wait for each other: one fails.
    perform pg_advisory_xact_lock(hashtextextended('pgflowq.migrate', 0));
    select array_agg((r.oid, g.access, r.rolname, g.tableoid)::pgflowq.grants) into matched
    from pgflowq.grants g join pg_roles r
        on case g.table_id when g.tableoid then r.oid = g.grantee else r.rolname = g.role_name end;
    delete from pgflowq.grants;
    insert into pgflowq.grants select * from unnest(matched);
end
$$;
