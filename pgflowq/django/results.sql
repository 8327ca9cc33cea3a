-- name: run
-- One run as JSON text, which every driver reads alike. The attempt that is running or has
-- succeeded is in `step_tasks`, and all the others are in `failed_attempts`.
select json_build_object(
    'id', r.run_id, 'path', r.flow_name, 'status', r.status, 'input', r.input,
    'output', r.output -> r.flow_name, 'error', r.error, 'traceback', r.traceback,
    'priority', r.priority, 'queue', d.queue_name, 'run_after', r.not_before,
    'enqueued_at', r.started_at, 'finished_at', r.finished_at,
    'latest', (
        select json_build_object('worker_id', worker_id, 'started_at', started_at)
        from pgflowq.step_tasks
        where run_id = %s::uuid and status in ('started', 'completed')
        limit 1
    ),
    'failures', array(
        select json_build_object(
            'worker_id', worker_id, 'started_at', started_at, 'error', error, 'traceback', traceback
        )
        from pgflowq.failed_attempts where run_id = r.run_id order by failed_at
    )
)::text
from pgflowq.runs r join pgflowq.steps d on d.version_id = r.version_id and d.step_name = r.flow_name
where r.run_id = %s::uuid;
