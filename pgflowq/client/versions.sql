-- name: current_version
select pgflowq.current_version(%s);

-- name: family
-- A version's graph, after those of all its subflows, which were registered before it.
with recursive family (version_id) as (
    select %s::integer
    union
    select child_version_id from family join pgflowq.steps using (version_id)
    where child_version_id is not null
)
select graph from family join pgflowq.flow_versions using (version_id) order by version_id;

-- name: register
select pgflowq.register_flows(%s::jsonb);
