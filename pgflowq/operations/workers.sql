-- name: list
select worker_id::text, hostname, pid, state,
    queues, concurrency, case when is_live then running_tasks else 0 end, hears_notifications,
    environment, git_commit, pgflowq_version, started_at, heartbeat_at,
    greatest(extract(epoch from now() - heartbeat_at), 0)::float8, kind, program, node
from (
    select worker_id, hostname, pid, state, is_live, queues, concurrency, running_tasks, hears_notifications,
        environment, git_commit, pgflowq_version, started_at, heartbeat_at,
        'flows' as kind, 'pgflowq worker' as program, null as node
    from pgflowq.worker_states
    union all
    select worker_id, hostname, pid, state, is_live, queues, concurrency, running_tasks, hears_notifications,
        null, null, pgflowq_version, started_at, heartbeat_at, 'celery', program, node
    from pgflowq.celery_worker_states
) workers
where is_live or %s
order by not is_live, case when is_live then started_at end, heartbeat_at desc;

-- name: served_queues
select unnest(queues) from pgflowq.serving_workers
union
select unnest(queues) from pgflowq.celery_worker_states where state = 'running';
