-- Takes over leases that ran out, counting the loss, so that the caller can decide their fate.
-- They are found apart from the lanes: by their time they would be behind the whole backlog.
-- The caller may move a message to another lane, so its first is noted for a later replay.
-- With an `environment`, the tasks of other environments are left to their own workers.
create or replace function pgflowq.lease_expired(
    queue text, wanted integer, lease interval, environment text default null
)
returns setof pgflowq.leased_message
language plpgsql as $$
begin
    return query execute format(
        $expired$
        update %1$s m
        set vt = $2 + $3, read_ct = m.read_ct + 1,
            headers = jsonb_build_object('first_lane', m.headers -> 'lane') || m.headers
                || jsonb_build_object('lost', expired.lost_leases)
        from (
            select ctid,
                case when headers ->> 'lost' ~ '^[0-9]{1,8}$' then (headers ->> 'lost')::integer + 1
                    else 1 end as lost_leases
            from %1$s
            where headers -> 'leased' is not null and vt <= $2
                and (pgflowq.attribute_of_lane(headers ->> 'lane', 'environment') <> $4) is not true
            order by vt
            limit $1
            for update skip locked
        ) expired
        where m.ctid = expired.ctid
        returning m.msg_id, m.read_ct, expired.lost_leases, m.message,
            case jsonb_typeof(m.headers #> '{leased,0}') when 'number'
                then (m.headers #> '{leased,0}')::bigint
            end
        $expired$,
        pgflowq.queue_table(queue)
    ) using wanted, clock_timestamp(), lease, environment;
end
$$;
