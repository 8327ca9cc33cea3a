-- Expiry, and retries of many runs at once.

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
