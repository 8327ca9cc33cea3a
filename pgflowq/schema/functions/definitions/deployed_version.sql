-- The version whose code now serves a flow's runs. After a rename with an alias, it has another name.
create or replace function pgflowq.deployed_version(flow text)
returns integer
language plpgsql stable security definer as $$
begin
    return pgflowq.newest_served_version((pgflowq.key_scope_of(flow)).flow_names);
end
$$;
