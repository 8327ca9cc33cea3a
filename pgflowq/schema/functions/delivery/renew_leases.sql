-- Extends leases without waiting for any lock, and returns those that it could not: `gone` if
-- the lease is no longer the caller's, and otherwise busy, to be tried again.
create or replace function pgflowq.renew_leases(
    queue text, message_ids bigint[], lease_tokens integer[], lease interval
)
returns table (message_id bigint, lease_token integer, gone boolean)
language plpgsql security definer as $$
begin
    return query execute format(
        $renew$
        with held as materialized (
            select h.message_id, h.lease_token, (
                select m.ctid from %1$s m
                where m.msg_id = h.message_id and m.read_ct = h.lease_token
                for no key update skip locked
            ) as locked_row
            from unnest($1, $2) as h (message_id, lease_token)
        ),
        renewed as (
            update %1$s m set vt = $3 from held where m.ctid = held.locked_row
            returning m.msg_id, m.read_ct
        )
        select message_id, lease_token, not exists (
            select from %1$s m
            where m.msg_id = held.message_id and m.read_ct = held.lease_token
            offset 0
        )
        from held
        where (message_id, lease_token) not in (select * from renewed)
        $renew$,
        pgflowq.queue_table(queue)
    ) using message_ids, lease_tokens, clock_timestamp() + lease;
end
$$;
