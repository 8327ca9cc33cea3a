-- Lets nothing start under a limit, or under one of its keys, for a while. A null `duration` lasts until
-- resume_limit. A pause that would end sooner than the one in force changes nothing. Returns its end.
create or replace function pgflowq.pause_limit(
    limit_name text, duration interval default null, key text default null, out paused_until timestamptz
)
language plpgsql security definer as $$
#variable_conflict use_variable
declare
    ends_at constant timestamptz := clock_timestamp() + coalesce(duration, '100 years');
begin
    perform pgflowq.lock_limit_by_name(limit_name, key);
    if key is null then
        update pgflowq.limits l set paused_until = greatest(l.paused_until, ends_at)
        where l.limit_name = limit_name
        returning l.paused_until into paused_until;
    else
        insert into pgflowq.limit_keys as k (limit_name, key, paused_until, expires_at)
        values (limit_name, key, ends_at, ends_at)
        on conflict on constraint limit_keys_pkey do update
        set paused_until = greatest(k.paused_until, ends_at), expires_at = greatest(k.expires_at, ends_at)
        returning k.paused_until into paused_until;
    end if;
    perform pgflowq.notify_at_commit('pgflowq_pauses');
end
$$;
