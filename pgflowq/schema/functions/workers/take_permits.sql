-- Charges claimed tasks to the limit that limit_allowance has locked.
create or replace function pgflowq.take_permits(name text, tokens bigint[], lease interval)
returns void
language plpgsql as $$
begin
    insert into pgflowq.limit_permits (token, limit_name, expires_at)
    select unnest(tokens), name, clock_timestamp() + lease
    from pgflowq.limits where limit_name = name and concurrency is not null;

    update pgflowq.limits
    set next_start_at = greatest(next_start_at, clock_timestamp() - slack_seconds * interval '1s')
        + cardinality(tokens) * spacing_seconds * interval '1s'
    where limit_name = name and rate_count is not null;
end
$$;
