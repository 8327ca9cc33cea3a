-- What operators need to find and steer work: expiry, bulk retries, searches, schedules that are made at run
-- time, and Celery's workers.

-- Whoever changes a run takes `runs` first, so all of them wait here, holding nothing.
lock table pgflowq.runs in access exclusive mode;

-- The runs that were started with `expires`, until a worker first claims one of their tasks.
create table pgflowq.expiring_runs (
    run_id uuid primary key,
    expires_at timestamptz not null
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
create index expiring_runs_by_time on pgflowq.expiring_runs (expires_at);
alter type pgflowq.new_run add attribute expires_at timestamptz;

-- Why a run is not retried.
create type pgflowq.refusal as (run_id uuid, message text, hint text);

-- This has other parameters now.
drop function if exists pgflowq.rejoin_keys;

-- Finding runs by label, and counting them without reading them.

-- A row for each label of each run, written "name=value". A GIN index on `runs.labels` could not
-- give the newest runs first, so a page of a common label would have to read all of its runs.
create table pgflowq.run_labels (
    label text collate "C",
    run_id uuid,
    primary key (label, run_id)
);

-- How many of the stored runs were started in each minute, and in each half hour, of the last
-- eight days. advance_run_counts fills it, for the runs of earlier versions too.
create table pgflowq.run_counts (
    minutes integer check (minutes in (1, 30)),
    starts_at timestamptz,
    flow_name text,
    runs bigint not null,
    primary key (minutes, starts_at, flow_name)
);

create table pgflowq.run_counts_progress (
    only_row boolean primary key default true check (only_row),
    -- A whole minute. The runs that were started from then on are not in the counts.
    counted_until timestamptz not null default 'epoch'
);
insert into pgflowq.run_counts_progress default values;

-- The minutes to count again. It has no key, so that those who add to it never wait for each other.
create table pgflowq.stale_run_counts (minute timestamptz not null);
alter table pgflowq.stale_run_counts replica identity full;
create index stale_run_counts_by_minute on pgflowq.stale_run_counts (minute);

-- Schedules that are made at run time. There may be very many, so a worker reads only those that it needs.

-- What each of a workflow's runs is labelled with. It is part of the definition.
alter table pgflowq.workflows add column labels jsonb;

create index workflows_by_next_tick on pgflowq.workflows (next_fire_at)
    where not paused and retired_at is null and next_fire_at is not null;
create index workflows_in_code on pgflowq.workflows (workflow_name) where version_id is not null;
create index refused_firings on pgflowq.firings (firing_id) where outcome = 'refused';

-- The workers that have run a release's commit. A row outlasts the worker's own, since tasks name it.
create table pgflowq.release_workers (
    worker_id uuid primary key,
    git_commit text not null
);
insert into pgflowq.release_workers
select worker_id, git_commit from pgflowq.workers
where git_commit in (select git_commit from pgflowq.releases);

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
