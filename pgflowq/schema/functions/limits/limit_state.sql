-- A limit as it stands for one key. A part that the limit lacks, or that is over, is null.
create or replace function pgflowq.limit_state(name text, limit_key text, at timestamptz)
returns setof pgflowq.limit_state
language sql stable
begin atomic
    select l.concurrency - coalesce(p.in_use, 0), p.first_lapses_at,
        k.next_start_at, l.spacing_seconds, l.slack_seconds, l.burst,
        nullif(greatest(l.paused_until, k.paused_until, at), at),
        case when k.reserved_until > at then k.reserved_for end, k.reserved_until
    from pgflowq.limits l
        left join pgflowq.limit_keys k on k.limit_name = name and k.key = limit_key,
        -- Lapsed permits are left to prune_leftovers.
        lateral (
            select sum(cost) as in_use, min(expires_at) as first_lapses_at from pgflowq.limit_permits
            where limit_name = name and key = limit_key and expires_at > at and l.concurrency is not null
        ) p
    where l.limit_name = name;
end;
