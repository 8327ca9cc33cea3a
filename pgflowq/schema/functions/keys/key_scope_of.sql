-- The scope within which a flow's keys are compared. An environment divides it further.
create or replace function pgflowq.key_scope_of(flow text, out found_scope pgflowq.key_scope)
language plpgsql stable as $$
begin
    select s.name, n.flow_names, array(
        select distinct on (ordered_by) o from pgflowq.flow_orderings o where flow_name = any (n.flow_names)
    )
    into found_scope
    from coalesce((select scope from pgflowq.key_scopes where flow_name = flow), flow) s (name), lateral (
        select coalesce(array_agg(flow_name), array[flow]) from pgflowq.key_scopes where scope = s.name
    ) n (flow_names);
end
$$;
