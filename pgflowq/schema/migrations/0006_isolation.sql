-- Like every migration, this one also replaces all functions.

-- Failed and cancelled runs whose failure handler, or uninterruptible step, may not have ended.
-- The check for missing messages finds them here, without reading every run that ever failed.
-- This comes first, since it does read them all, and no lock that a producer waits for is held yet.
create table pgflowq.stopped_runs_with_tasks (run_id uuid primary key);
insert into pgflowq.stopped_runs_with_tasks
select run_id from pgflowq.runs r
where status in ('failed', 'cancelled')
    and exists (select from pgflowq.step_tasks where run_id = r.run_id and finished_at is null);

-- A worker is live until it stops or its heartbeat runs out. It is draining from the moment that
-- it is asked to, though it learns of that only at its next heartbeat.
create view pgflowq.worker_states as
select w.*, l.is_live,
    case
        when w.status = 'stopped' then 'stopped'
        when not l.is_live then 'lost'
        when w.drain_requested then 'draining'
        else w.status
    end as state
from pgflowq.workers w,
    lateral (select w.status <> 'stopped' and w.expires_at > now()) l (is_live);

-- The workers that take new work: those that are live and not draining.
create view pgflowq.serving_workers as
select * from pgflowq.worker_states where state = 'running';

drop function if exists pgflowq.live_workers;

-- A session's cookie is valid by its signature alone, so a sign-out is kept until it expires.
create table pgflowq.ended_dashboard_sessions (
    session_id text primary key,
    expires_at timestamptz not null
);

-- A retry leaves `started_at` alone, so that it agrees with the run's id and with the steps that
-- the retry keeps.
alter table pgflowq.runs add column retried_at timestamptz;

create or replace view pgflowq.events as
select run_id, event_id, step_name, status, happened_at, skip_reason, error
from pgflowq.past_events
union all
select run_id, started_event, null, 'started', coalesce(retried_at, started_at), null, null
from pgflowq.runs
union all
select run_id, ended_event, null, status, finished_at, null, error
from pgflowq.runs where ended_event is not null
union all
select run_id, started_event, step_name, 'started', started_at, null, null
from pgflowq.step_states where started_event is not null
union all
select run_id, ended_event, step_name, status, finished_at, skip_reason, error
from pgflowq.step_states where ended_event is not null;

-- A worker that lives but cannot record a result, or open its connections, says so here.
alter table pgflowq.workers add column stuck_since timestamptz, add column unable_to text;

-- These have other names now. Only the engine's own functions called them.
drop function if exists pgflowq.record_setbacks, pgflowq.weigh_leaves, pgflowq.hand_on,
    pgflowq.occupy_limit, pgflowq.free_limit_slots, pgflowq.start_subflows, pgflowq.set_messages_aside;

-- These get other parameters or results.
drop function if exists pgflowq.create_tasks, pgflowq.start_steps, pgflowq.complete_runs,
    pgflowq.report_to_parents;

-- The usual words for these things. Released code reads the table set_aside and the column
-- queues.face, so those two keep their names.
alter type pgflowq.face rename to queue_kind;
alter table pgflowq.limit_slots rename to limit_permits;
create view pgflowq.dead_letters as
select set_aside_id as dead_letter_id, queue_name, message_id, body, headers, reason,
    set_aside_at as created_at
from pgflowq.set_aside;
