-- name: states
select definition, has_worker, usual_environment, last_run_id::text, last_status, last_run_at,
    awaited_commit, last_outcome, last_reason
from pgflowq.workflow_states(%s);

-- name: names
select workflow_name from pgflowq.workflows where retired_at is null;

-- name: firings
select f.scheduled_for, f.fired_at, f.outcome, f.reason, f.run_id::text, r.status
from pgflowq.firings f left join pgflowq.runs r using (run_id)
where f.workflow_name = %s
order by f.firing_id desc;

-- name: now
select clock_timestamp();

-- name: create
select pgflowq.create_workflow(%s::jsonb, %s);

-- name: delete
select pgflowq.delete_workflow(%s);

-- name: pause
select pgflowq.pause_workflow(%s);

-- name: resume
select pgflowq.resume_workflow(%s, %s, %s);

-- name: start_slots
select array_to_string(pgflowq.start_slots(%s::jsonb, %s::timestamptz[]), ' ');
