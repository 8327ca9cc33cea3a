-- Celery's workers and finished tasks, for operators to see.

-- Each Celery worker's last heartbeat. Workers of earlier releases send none.
create table pgflowq.celery_workers (
    worker_id uuid primary key,
    -- Celery's name for it, such as celery@host.
    node text not null,
    program text not null check (program in ('celery worker', 'pgflowq worker')),
    hostname text not null,
    pid integer not null,
    status text not null check (status in ('running', 'draining', 'stopped')),
    drain_requested boolean not null default false,
    key_prefix text not null,
    queues text[] not null,
    concurrency integer not null,
    running_tasks integer not null,
    -- The oldest of the running tasks. One that has been acknowledged has no message to be found by.
    tasks jsonb not null,
    -- The revokes that it has yet to hear of: each task's id, and whether to terminate it.
    revokes jsonb not null default '{}',
    hears_notifications boolean not null,
    pgflowq_version text not null,
    started_at timestamptz not null,
    heartbeat_at timestamptz not null,
    expires_at timestamptz not null
) with (fillfactor = 50);

create view pgflowq.celery_worker_states as
select w.*, l.is_live,
    case
        when w.status = 'stopped' then 'stopped'
        when not l.is_live then 'lost'
        when w.drain_requested then 'draining'
        else w.status
    end as state
from pgflowq.celery_workers w, lateral (select w.status <> 'stopped' and w.expires_at > now()) l (is_live);

-- What can be shown of a result without decoding it. A plain success has no `details`.
alter table pgflowq.celery_results
    add column stored_at timestamptz, add column task_name text, add column details jsonb;

-- It gains two parameters with defaults, so earlier releases' calls still fit.
drop function if exists
    pgflowq.celery_store_result(text, bytea, boolean, interval, text, text, text, bigint, integer);
