-- Adds to a task's `details` what earlier tries have left: when its run was last retried, which tells a worker
-- that the payloads it remembers are outdated, and how many of its attempts do not count.
create or replace function pgflowq.with_retry_details(details text, retried_at timestamptz, forgiven_attempts integer)
returns text
language sql stable
return case when retried_at is null and forgiven_attempts = 0 then details else (
    coalesce(details::jsonb, '{}')
        || jsonb_build_object('retried_at', extract(epoch from retried_at), 'forgiven_attempts', forgiven_attempts)
)::text end;
