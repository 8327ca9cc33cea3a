-- name: due
select * from pgflowq.due_workflows(%s, %s);

-- name: fire
select outcome, run_id::text, reason, look_again_in
from pgflowq.fire_workflow(%s, %s, %s, %s, %s, %s::jsonb, %s);

-- name: retire
select pgflowq.retire_workflows(%s, %s::text[], %s::text[]);
