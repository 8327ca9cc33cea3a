-- Closes every function to PUBLIC, gives each role what grant_access has promised it, and returns the
-- time. Each migration and each restore calls it, by refreshing the view `access_applied`.
--
-- To withhold usage of the schema would not be enough. Every role with any access has that, and so
-- has every member of pg_read_all_data.
create or replace function pgflowq.apply_access()
returns timestamptz
language plpgsql as $$
declare
    open_function regprocedure;
begin
    perform pgflowq.match_grants_to_roles();
    for open_function in
        select p.oid
        from pg_proc p
            join pg_namespace n on n.oid = p.pronamespace
            join pgflowq.private_schemas on schema_name = n.nspname
        where has_function_privilege('public', p.oid, 'execute') and pg_has_role(p.proowner, 'usage')
    loop
        execute format('revoke all on routine %s from public', open_function);
    end loop;
    revoke all on all tables in schema pgflowq from public;

    -- The view step_tasks calls it.
    grant execute on function pgflowq.current_claim to pg_read_all_data;
    perform pgflowq.apply_grant(grantee, access) from pgflowq.grants;
    return now();
end
$$;
