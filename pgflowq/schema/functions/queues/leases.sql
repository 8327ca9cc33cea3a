-- Taking, renewing and ending the leases on messages.

-- Leases the first due messages of a lane, without ever waiting. The token is the message's read
-- count, which only rises. Starting at the lane's first message skips its dead index entries.
-- With a `worker`, each message also gets that worker's claim on the flow task that it names.
create or replace function pgflowq.lease_messages(
    queue text, lane text, first_due_at timestamptz, wanted integer, lease interval,
    worker uuid default null, first_message_id bigint default 0,
    out messages pgflowq.leased_message[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.lease_' || pgflowq.pgmq_name(queue) || '($1, $2, $3, $4, $5, $6)'
    into messages using lane, first_due_at, first_message_id, wanted, lease, worker;
end
$$;

-- lease_messages for messages that peek_messages has shown. Those that are locked or taken are left out.
create or replace function pgflowq.lease_by_id(
    queue text, message_ids bigint[], lease interval, worker uuid, out messages pgflowq.leased_message[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.pick_' || pgflowq.pgmq_name(queue) || '($1, $2, $3)'
    into messages using message_ids, lease, worker;
end
$$;

-- Keeps leases from being taken over, and their messages from being deleted, until this transaction ends.
-- They can still be renewed. It never waits, and says for each, in order: `held`, `lost` or `busy`.
create or replace function pgflowq.hold_leases(
    queue text, message_ids bigint[], lease_tokens integer[], out outcomes text[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.hold_' || pgflowq.pgmq_name(queue) || '($1, $2)'
    into outcomes using message_ids, lease_tokens;
end
$$;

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

-- Ends leases and leaves the messages to be taken again. Any array but the ids may be null:
-- no token skips the fence, no time gives a message its old place, and no lane keeps its own.
-- A keyed lane must be named, so that it gets its turn.
create or replace function pgflowq.release_messages(
    queue text, message_ids bigint[], lease_tokens integer[], due_at timestamptz[], lanes text[]
)
returns void
language plpgsql as $$
declare
    queue_table text := pgflowq.queue_table(queue);
begin
    execute format(
        $release$
        update %s m
        set vt = coalesce(r.due_at, m.enqueued_at), read_ct = m.read_ct + 1,
            headers = m.headers - 'leased' || jsonb_strip_nulls(jsonb_build_object('lane', r.lane))
        from unnest($1, $2, $3, $4) as r (message_id, lease_token, due_at, lane)
        where m.msg_id = any (array[r.message_id])
            and m.read_ct = coalesce(r.lease_token, m.read_ct)
        $release$,
        queue_table
    ) using message_ids, lease_tokens, due_at, lanes;
    if '~' <= any (lanes collate "C") then
        perform pgflowq.add_turns(queue, lanes, due_at);
    end if;
    perform pgflowq.notify_at_commit(queue_table);
end
$$;

-- When the queue's first lease may be taken over, or null if it has none. If finding that out
-- was dear, `ask_again_in` is the least time for which the caller should not repeat it.
--
-- Nobody can renew while the server is down. So if a leased message is older than the server's
-- start, its holder gets some seconds to reconnect, and to renew or report.
create or replace function pgflowq.next_lease_expiry(
    queue text, out expires_at timestamptz, out ask_again_in interval
)
language plpgsql as $$
declare
    grace_ends_at constant timestamptz := pg_postmaster_start_time() + interval '10s';
    leases_index constant oid := to_regclass('pgmq.leased_' || pgflowq.pgmq_name(queue));
    entries bigint := pg_stat_get_xact_tuples_returned(leases_index);
    spans_restart boolean;
begin
    execute format(
        $first$ select vt from %s where headers -> 'leased' is not null order by vt limit 1 $first$,
        pgflowq.queue_table(queue)
    ) into expires_at;
    entries := pg_stat_get_xact_tuples_returned(leases_index) - entries;
    ask_again_in := pgflowq.sweep_interval(entries);

    if expires_at < grace_ends_at and clock_timestamp() < grace_ends_at then
        execute format(
            $older$
            select exists (select from %s where headers -> 'leased' is not null and enqueued_at < $1)
            $older$,
            pgflowq.queue_table(queue)
        ) into spans_restart using pg_postmaster_start_time();
    end if;
    expires_at := case when spans_restart then grace_ends_at else expires_at end;
end
$$;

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
