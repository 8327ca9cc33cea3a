-- Writes a queue's hottest statements as functions of its own, in the schema pgflowq_queues.
-- A statement that is built around a table's name is planned on every call, which for a single
-- message costs several times what it takes to run. A function keeps its plan.
create or replace function pgflowq.compile_queue(queue text)
returns void
language plpgsql as $compile$
declare
    short_name constant text := pgflowq.pgmq_name(queue);
    -- The body of a function that leases the messages which a query has locked.
    leasing constant text := $leasing$
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        declare
            leased_at timestamptz := clock_timestamp();
        begin
            with leased as (
                update pgmq.q_%1$s m
                set vt = leased_at + lease, read_ct = m.read_ct + 1,
                    headers = case jsonb_typeof(m.headers) when 'object' then m.headers else '{}' end
                        || case when worker is null then '{"leased": true}'
                            else jsonb_build_object('leased', pgflowq.new_claim(worker, leased_at))
                        end
                from (
%2$s
                ) due
                where m.ctid = due.ctid
                returning (
                    m.msg_id, m.read_ct,
                    case when m.headers ->> 'lost' ~ '^[0-9]{1,9}$' then (m.headers ->> 'lost')::integer
                        else 0 end,
                    m.message, (m.headers #> '{leased,0}')::bigint
                )::pgflowq.leased_message as message
            )
            select array_agg(message) into messages from leased;
        end
        $$;
    $leasing$;
begin
    execute format(
        $functions$
        create or replace function pgflowq_queues.send_%1$s(
            bodies jsonb[], lanes text[], due_at timestamptz[], out message_ids bigint[]
        )
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        declare
            sent_at timestamptz := clock_timestamp();
        begin
            -- Most sends have one message, for which the plainer statement is cheaper.
            if cardinality(bodies) = 1 then
                insert into pgmq.q_%1$s (enqueued_at, vt, message, headers)
                values (
                    sent_at, greatest(due_at[1], sent_at), bodies[1], jsonb_build_object('lane', lanes[1])
                )
                returning array[msg_id] into message_ids;
            else
                with sent as (
                    insert into pgmq.q_%1$s (enqueued_at, vt, message, headers)
                    select sent_at, greatest(unnest(due_at), sent_at), unnest(bodies),
                        jsonb_build_object('lane', unnest(lanes))
                    returning msg_id
                )
                select array_agg(msg_id) into message_ids from sent;
            end if;
            perform pgflowq.notify_at_commit('pgmq.q_%1$s');
        end
        $$;

        create or replace function pgflowq_queues.lanes_%1$s(
            prefix text, from_lane text, most integer, out heads pgflowq.lane_head[]
        )
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        declare
            head pgflowq.lane_head;
        begin
            heads := '{}';
            loop
                select coalesce(headers ->> 'lane', '') collate "C", vt, msg_id into head
                from pgmq.q_%1$s
                where headers -> 'leased' is null
                    and coalesce(headers ->> 'lane', '') collate "C" >= from_lane
                    and coalesce(headers ->> 'lane', '') collate "C" < '~'
                order by 1, 2, 3
                limit 1;
                exit when not found or not starts_with(head.lane, prefix);
                heads := heads || head;
                exit when cardinality(heads) = most;
                from_lane := head.lane || chr(1);
            end loop;
        end
        $$;

        -- The same, for the lanes that had messages before, or have some with ids above a given one.
        create or replace function pgflowq_queues.resume_%1$s(
            prefix text, old_heads jsonb, read_up_to bigint
        )
        returns pgflowq.lane_head[]
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        begin
            return array(
                select (place.lane, head.vt, head.msg_id)::pgflowq.lane_head
                from (
                    select lane, min(due_at) as due_at, min(message_id) as message_id
                    from (
                        select * from jsonb_populate_recordset(null::pgflowq.lane_head, old_heads)
                        union all
                        select coalesce(headers ->> 'lane', ''), vt, msg_id
                        from (
                            select headers, vt, msg_id from pgmq.q_%1$s
                            where msg_id > read_up_to offset 0
                        ) recent
                        where headers -> 'leased' is null
                    ) known
                    where starts_with(lane, prefix) and lane collate "C" < '~'
                    group by lane
                ) place, lateral (
                    select vt, msg_id from pgmq.q_%1$s
                    where headers -> 'leased' is null
                        and coalesce(headers ->> 'lane', '') collate "C" = place.lane
                        and (vt, msg_id) >= (place.due_at, place.message_id)
                    order by vt, msg_id
                    limit 1
                ) head
            );
        end
        $$;

        create or replace function pgflowq_queues.next_%1$s(head pgflowq.lane_head)
        returns timestamptz
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        begin
            return (
                select vt from pgmq.q_%1$s
                where headers -> 'leased' is null
                    and coalesce(headers ->> 'lane', '') collate "C" = head.lane
                    and (vt, msg_id) >= (head.due_at, head.message_id)
                order by vt, msg_id
                limit 1
            );
        end
        $$;

        create or replace function pgflowq_queues.lease_%1$s(
            lane text, first_due_at timestamptz, first_message_id bigint, wanted integer,
            lease interval, worker uuid, out messages pgflowq.leased_message[]
        )
        %2$s

        create or replace function pgflowq_queues.pick_%1$s(
            message_ids bigint[], lease interval, worker uuid, out messages pgflowq.leased_message[]
        )
        %3$s

        create or replace function pgflowq_queues.hold_%1$s(message_ids bigint[], lease_tokens integer[])
        returns text[]
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        begin
            return array(
                select case
                    when wanted.lease_token = (
                        select read_ct from pgmq.q_%1$s where msg_id = wanted.message_id
                        for key share skip locked
                    ) then 'held'
                    when wanted.lease_token = (
                        select read_ct from pgmq.q_%1$s where msg_id = wanted.message_id
                    ) then 'busy'
                    else 'lost'
                end
                from unnest(message_ids, lease_tokens) as wanted (message_id, lease_token)
            );
        end
        $$;

        create or replace function pgflowq_queues.mark_%1$s(message_id bigint, lease_token integer)
        returns boolean
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        begin
            update pgmq.q_%1$s set headers = headers || '{"leased": "begun"}'
            where msg_id = message_id and read_ct = lease_token;
            return found;
        end
        $$;

        create or replace function pgflowq_queues.peek_%1$s(
            lanes text[], most integer[], due_by timestamptz
        )
        returns pgflowq.candidate[]
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        begin
            return array(
                select (wanted.lane, m.msg_id, m.vt, m.message)::pgflowq.candidate
                from unnest(lanes, most) as wanted (lane, most), lateral (
                    select msg_id, vt, message from pgmq.q_%1$s
                    where headers -> 'leased' is null
                        and coalesce(headers ->> 'lane', '') collate "C" = wanted.lane and vt <= due_by
                    order by vt, msg_id
                    limit coalesce(wanted.most, 1)
                ) m
            );
        end
        $$;

        create or replace function pgflowq_queues.delete_%1$s(
            message_ids bigint[], lease_tokens integer[]
        )
        returns void
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        begin
            if lease_tokens is null then
                delete from pgmq.q_%1$s where msg_id = any (message_ids);
            else
                delete from pgmq.q_%1$s m
                using unnest(message_ids, lease_tokens) as d (message_id, lease_token)
                where m.msg_id = any (array[d.message_id]) and m.read_ct = d.lease_token;
            end if;
        end
        $$;

        create or replace function pgflowq_queues.end_%1$s(
            reports pgflowq.report[], message_ids bigint[], out ended pgflowq.ended_claim[]
        )
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        begin
            with deleted as (
                delete from pgmq.q_%1$s m
                using rows from (unnest(reports), unnest(message_ids)) r
                where m.msg_id = any (array[r.unnest])
                    and m.headers #> '{leased,0}' = to_jsonb(r.token)
                returning r.run_id, r.step_id, r.output, pgflowq.claim_in(m.headers) as claim
            )
            select array_agg((
                run_id, step_id, coalesce(output, 'null'), (claim).worker_id, (claim).claimed_at
            )::pgflowq.ended_claim)
            into ended from deleted;
        end
        $$;

        create or replace function pgflowq_queues.replace_%1$s(
            old_message_id bigint, old_token bigint, body jsonb, lane text, lease interval,
            worker uuid,
            out message_id bigint, out token bigint, out old_worker uuid, out old_claimed_at timestamptz
        )
        language plpgsql set search_path = pg_catalog, pg_temp as $$
        declare
            sent_at timestamptz := clock_timestamp();
        begin
            delete from pgmq.q_%1$s
            where msg_id = old_message_id and headers #> '{leased,0}' = to_jsonb(old_token)
            returning (pgflowq.claim_in(headers)).worker_id, (pgflowq.claim_in(headers)).claimed_at
            into old_worker, old_claimed_at;
            if found then
                insert into pgmq.q_%1$s (enqueued_at, vt, read_ct, message, headers)
                values (
                    sent_at, sent_at + lease, 1, body,
                    jsonb_build_object('lane', lane, 'leased', pgflowq.new_claim(worker, sent_at))
                )
                returning msg_id, (headers #> '{leased,0}')::bigint into message_id, token;
            end if;
        end
        $$;

        revoke all on function pgflowq_queues.send_%1$s, pgflowq_queues.lanes_%1$s,
            pgflowq_queues.lease_%1$s, pgflowq_queues.delete_%1$s, pgflowq_queues.end_%1$s,
            pgflowq_queues.replace_%1$s, pgflowq_queues.resume_%1$s, pgflowq_queues.peek_%1$s,
            pgflowq_queues.pick_%1$s, pgflowq_queues.hold_%1$s, pgflowq_queues.mark_%1$s,
            pgflowq_queues.next_%1$s from public;
        $functions$,
        short_name,
        format(leasing, short_name, format(
            $first_due$
            select ctid from pgmq.q_%s
            where headers -> 'leased' is null
                and coalesce(headers ->> 'lane', '') collate "C" = lane
                and (vt, msg_id) >= (first_due_at, first_message_id) and vt <= leased_at
            order by vt, msg_id
            limit wanted
            for update skip locked
            $first_due$,
            short_name
        )),
        -- `is true` keeps the planner from the index of all waiting messages.
        format(leasing, short_name, format(
            $by_id$
            select m.ctid from unnest(message_ids) message_id, lateral (
                select ctid from pgmq.q_%s
                where msg_id = message_id and (headers -> 'leased' is null and vt <= leased_at) is true
                for update skip locked
            ) m
            $by_id$,
            short_name
        ))
    );
end
$compile$;
