-- Ends the pause of one of a limit's keys, or else every pause of the limit and of its keys.
-- Returns whether that lets tasks start: not if nothing was paused, nor for a key whose whole limit still is.
create or replace function pgflowq.resume_limit(limit_name text, key text default null)
returns boolean
language plpgsql security definer as $$
#variable_conflict use_variable
declare
    was_paused boolean;
begin
    -- An older snapshot would miss the lanes held back since, and they would wait out the whole pause.
    if current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
        raise exception 'A limit cannot be resumed under %.', upper(current_setting('transaction_isolation'))
            using errcode = 'PQ001', hint = 'Resume it in a READ COMMITTED transaction.';
    end if;
    perform pgflowq.lock_limit_by_name(limit_name, key);
    update pgflowq.limits l set paused_until = null
    where l.limit_name = limit_name and key is null and l.paused_until > clock_timestamp();
    was_paused := found;

    update pgflowq.limit_keys k
    set paused_until = null, expires_at = greatest(
        now(), k.reserved_until,
        k.next_start_at + (
            select coalesce(burst, rate_count) * spacing_seconds * interval '1s'
            from pgflowq.limits l where l.limit_name = limit_name
        )
    )
    where k.limit_name = limit_name and k.key = coalesce(key, k.key) and k.paused_until > clock_timestamp();
    was_paused := was_paused or found;

    perform pgflowq.reconsider_limit(limit_name, key);
    return was_paused and not exists (
        select from pgflowq.limits l where l.limit_name = limit_name and l.paused_until > clock_timestamp()
    );
end
$$;
