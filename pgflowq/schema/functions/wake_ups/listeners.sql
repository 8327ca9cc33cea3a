-- The advisory lock that a channel's listeners share, for the channels that every task would notify
-- though usually nobody waits: the ends of runs, of steps and of Celery's tasks. It is null for any other.
create or replace function pgflowq.listeners_lock(channel text)
returns bigint
language sql immutable
return case when channel in ('pgflowq_runs', 'pgflowq_steps') or starts_with(channel, 'pgflowq.results.') then
    hashtextextended(rtrim(channel, '0123456789'), 3)
end;

-- Has notify_at_commit count this session as a listener to these channels, for as long as it lasts.
create or replace function pgflowq.register_listener(channels text[])
returns void
language plpgsql security definer as $$
begin
    perform pg_advisory_lock_shared(pgflowq.listeners_lock(channel)) from unnest(channels) channel;
end
$$;

-- Whether another session holds an advisory lock. Only a session's lock can be given back at once. Nothing,
-- not even a cancel, can come between two calls of one expression, so the session never keeps it.
create or replace function pgflowq.is_held(advisory_lock bigint)
returns boolean
language sql
return case when pg_try_advisory_lock(advisory_lock) then not pg_advisory_unlock(advisory_lock) else true end;
