-- Those of the pairs of a limit and a key under which nothing may start. See paused_queues.
create or replace function pgflowq.paused_limits(names text[], keys text[])
returns table (name text, key text)
language plpgsql stable security definer as $$
begin
    return query
    select asked.name, asked.key from unnest(names, keys) as asked (name, key)
    where now() < greatest(
        (select paused_until from pgflowq.limits where limit_name = asked.name),
        (select paused_until from pgflowq.limit_keys k where k.limit_name = asked.name and k.key = asked.key)
    );
end
$$;
