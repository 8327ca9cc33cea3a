-- Makes a role a producer, a controller, a worker or a reader, replacing whatever access it had before.
create or replace function pgflowq.grant_access(role_name text, access text)
returns void
language plpgsql as $$
declare
    grantee regrole := to_regrole(quote_ident(role_name));
begin
    if access is null or access not in ('producer', 'controller', 'worker', 'reader') then
        raise exception 'There is no access "%".', access
            using errcode = 'PQ001', hint = 'Choose controller, producer, worker or reader.';
    end if;
    perform pgflowq.revoke_access(role_name);
    insert into pgflowq.grants values (grantee, access, role_name, 'pgflowq.grants'::regclass);
    perform pgflowq.apply_grant(grantee, access);
    -- A partial restore may have left the functions open, and the role could then call them all.
    if has_function_privilege('public', 'pgflowq.apply_access()', 'execute') then
        refresh materialized view pgflowq.access_applied;
    end if;
end
$$;
