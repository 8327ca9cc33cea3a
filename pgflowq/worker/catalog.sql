-- name: new_versions
select v.version_id, v.registered_at, v.graph, (
    select jsonb_object_agg(step_name, step_id) from pgflowq.steps where version_id = v.version_id
)
from pgflowq.flow_versions v
where v.flow_name = any (%s) and v.version_id >= %s;

-- name: update_limits
select pgflowq.update_limits(%s::jsonb);
