-- name: runs
select run_id::text, flow_name, status, workflow_name, started_at, finished_at,
    coalesce(finished_at, clock_timestamp()) - started_at, failed_step, error
from pgflowq.runs
where run_id = any (%s::uuid[])
order by runs.run_id desc;

-- name: details
select input::text, output::text, traceback, priority, idempotency_key, not_before, environment,
    release_id, pinned_commit, parent_run_id::text
from pgflowq.runs
where run_id = %s;

-- name: steps
select s.step_name, d.kind, s.status, d.queue_name,
    s.total_tasks - s.remaining_tasks, s.total_tasks,
    coalesce(s.finished_at, clock_timestamp()) - s.started_at,
    s.skip_reason, coalesce(s.error, failures.last_error), failures.count,
    s.status = 'started' and d.queue_name is not null and not exists (
        select from pgflowq.serving_workers w
        where s.step_id = any (w.step_ids) and d.queue_name = any (w.queues)
            and coalesce(w.git_commit = r.pinned_commit, r.pinned_commit is null and not w.pinned_only)
    )
from pgflowq.runs r join pgflowq.step_states s using (run_id) join pgflowq.steps d using (step_id),
    lateral (
        select count(*), (array_agg(f.error order by f.failed_at desc))[1] as last_error
        from pgflowq.failed_attempts f
        where f.run_id = s.run_id and f.step_id = s.step_id
    ) failures
where r.run_id = %s
order by d.position;

-- name: outputs
select step_name, output::text from pgflowq.step_states where run_id = %s and status = 'completed';

-- name: outcomes
select run_id::text, status, output::text, failed_step, error
from unnest(%s::uuid[]) with ordinality as asked (run_id, position) join pgflowq.runs using (run_id)
order by position;

-- name: count_unfinished
select count(*) from pgflowq.runs where run_id = any (%s::uuid[]) and status = 'started';
