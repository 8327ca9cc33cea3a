-- name: status
select status, flow_name from pgflowq.runs where run_id = %s;

-- name: outcome
select status, output, failed_step, error, traceback from pgflowq.runs where run_id = %s;

-- name: steps
select s.step_name, s.status, s.output, s.skip_reason, s.error, s.traceback,
    s.started_at, s.finished_at
from pgflowq.step_states s
where s.run_id = %s
order by s.step_id;

-- name: step_ids
select step_name, step_id from pgflowq.step_states where run_id = %s;

-- name: tasks
select task_index, status, attempts, output, error, traceback, queue_name, message_id,
    child_run_id::text, started_at, finished_at
from pgflowq.step_tasks
where run_id = %s and step_id = %s
order by task_index;

-- name: progress
select r.status, s.step_name, s.status,
    case d.kind when 'map' then coalesce(s.total_tasks - s.remaining_tasks, 0)
        else (s.status = 'completed')::integer end,
    case d.kind when 'map' then s.total_tasks else 1 end,
    s.skip_reason
from pgflowq.runs r join pgflowq.step_states s using (run_id) join pgflowq.steps d using (step_id)
where r.run_id = %s
order by s.step_id;

-- name: events
-- A stopped run is not over while its failure handler or an uninterruptible step runs.
select r.finished_at is not null and not exists (
        select from pgflowq.step_states where run_id = %(run_id)s and finished_at is null
    ),
    e.event_id, e.step_name, e.status, e.happened_at, e.skip_reason, e.error
from pgflowq.runs r left join (
    select * from pgflowq.events where run_id = %(run_id)s and event_id > %(after)s
) e on true
where r.run_id = %(run_id)s
order by e.event_id;

-- name: cancel
select pgflowq.cancel_run(%s);

-- name: retry
select pgflowq.retry_run(%s, %s);

-- name: retry_and_ask_again
select pgflowq.retry_and_ask_again(%s, %s);

-- name: signal
select pgflowq.signal(%s, %s, %s::jsonb);
