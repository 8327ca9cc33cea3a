-- Those of the results that exist and have not expired.
create or replace function pgflowq.celery_read_results(keys text[])
returns table (key text, value bytea)
language plpgsql stable security definer as $$
begin
    -- The test is not a plain comparison, or the planner might walk the index of expiry times.
    return query
    select r.key, r.value
    from pgflowq.celery_results r
    where r.key = any (keys) and (r.expires_at > now()) is true;
end
$$;
