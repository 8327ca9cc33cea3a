-- Revokes every privilege that a role has in this schema, whether from grant_access or by hand.
create or replace function pgflowq.revoke_access(role_name text)
returns void
language plpgsql as $$
declare
    former regrole := to_regrole(quote_ident(role_name));
begin
    if former is null then
        raise exception 'There is no role "%".', role_name
            using errcode = 'PQ001', hint = 'Create it first, and mind the case of its name.';
    end if;
    if former = (select relowner from pg_class where oid = 'pgflowq.grants'::regclass) then
        raise exception 'Role "%" owns the schema, and needs all its access.', role_name
            using errcode = 'PQ001', hint = 'Create another role.';
    end if;
    perform pgflowq.match_grants_to_roles();
    delete from pgflowq.grants where grantee = former;
    execute format(
        'revoke all on all functions in schema pgflowq from %1$s;'
        'revoke all on all tables in schema pgflowq from %1$s;'
        'revoke all on schema pgflowq from %1$s',
        former
    );
end
$$;
