-- Gives a flow and its aliases one scope for their keys.
--
-- They take the scope that is in use, so a rename changes no stored key, and starts under both names may
-- go on side by side. The flow keeps that scope when an alias is removed. The former name then gets a new
-- one, since an unrelated flow may take that name.
create or replace function pgflowq.share_key_scope(flow text, aliases text[])
returns void
language plpgsql as $$
declare
    names constant text[] := flow || aliases;
    sharing text[];
    former_name text;
    shared_scope text;
begin
    -- Nearly every call finds nothing to do, and takes no lock.
    for pass in 1..2 loop
        sharing := (pgflowq.key_scope_of(flow)).flow_names;
        -- Code from before a rename does not know of the new name, and must not undo it.
        if names <@ sharing and (
            sharing <@ names or (select is_alias from pgflowq.key_scopes where flow_name = flow)
        ) then
            return;
        end if;
        perform pg_advisory_xact_lock(hashtextextended('pgflowq.queues', 0));
    end loop;

    shared_scope := (pgflowq.key_scope_of(coalesce(
        (select flow_name from pgflowq.flow_versions where flow_name = any (names) order by version_id desc limit 1),
        flow
    ))).name;
    for former_name in
        select flow_name from pgflowq.key_scopes
        where (scope = shared_scope or flow_name = any (sharing)) and flow_name <> all (names)
    loop
        perform pgflowq.move_to_key_scope(array[former_name], former_name || '#' || nextval('pgflowq.places'));
    end loop;
    perform pgflowq.move_to_key_scope(names, shared_scope);
    update pgflowq.key_scopes set is_alias = flow_name <> flow where flow_name = any (names);
end
$$;
