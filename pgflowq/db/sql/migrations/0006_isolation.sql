-- Like every migration, this one also replaces all functions.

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
