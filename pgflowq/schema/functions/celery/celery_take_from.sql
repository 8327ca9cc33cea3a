-- Settles earlier deliveries and leases the next messages of some queues, in one round trip and one
-- commit. The best priority goes first whichever queue has it, and a tie goes to the queue that is
-- listed first. Besides the messages, it returns a row without one for each lane that has any
-- waiting, which says how long until the first of them is due, and likewise for each queue to which
-- a message is being committed. A row with only a queue and a `body` has that queue's bookmark, to
-- pass back under its name in `bookmarks`.
create or replace function pgflowq.celery_take_from(
    settlements jsonb, queues text[], wanted integer, lease_seconds float8,
    highest_first boolean, takes_suspect boolean, bookmarks jsonb default null
)
returns table (
    queue text, store text, message_id bigint, lease_token integer, lost_leases integer, body text,
    priority integer, expired boolean, revoked boolean, due_in float8
)
language plpgsql security definer as $$
declare
    has_revokes boolean := exists (select from pgflowq.celery_revokes);
    room integer := wanted;
    taken integer;
    head record;
begin
    if settlements is not null then
        perform pgflowq.celery_settle(settlements);
    end if;

    foreach queue in array queues loop
        due_in := pgflowq.look_again_for_commits(
            pgflowq.celery_channel(queue, (pgflowq.celery_place(queue)).store <> queue)
        );
        if due_in is not null then
            return next;
        end if;
    end loop;

    for head in
        select q.name, place.store, l.lane, l.due_at, l.message_id, own.lane as own_lane,
            lanes.bookmark
        from unnest(queues) with ordinality as q (name, position),
            pgflowq.celery_place(q.name) place,
            pgflowq.read_lanes(place.store, place.prefix, bookmarks -> q.name) lanes,
            -- The bookmark's row has no lane.
            unnest(lanes.heads || case when lanes.bookmark is not null
                then array[null::pgflowq.lane_head]
            end) l,
            substr(l.lane, length(place.prefix) + 1) as own (lane)
        order by l.lane <> 'suspect', case when highest_first then own.lane end collate "C" desc,
            own.lane collate "C", q.position
    loop
        if head.lane is null then
            return query select head.name, null, null::bigint, null::integer, null::integer,
                head.bookmark::text, null::integer, null::boolean, null::boolean, null::float8;
            continue;
        end if;
        continue when head.lane = 'suspect' and not takes_suspect;
        if room > 0 and head.due_at <= clock_timestamp() then
            return query
            select head.name, head.store, m.message_id, m.lease_token, m.lost_leases, m.body::text,
                case when head.own_lane ~ '^[0-9]{3}$' then head.own_lane::integer else 0 end,
                jsonb_typeof(m.body -> 'expires_at') = 'number'
                    and m.body -> 'expires_at' < to_jsonb(extract(epoch from now())),
                has_revokes and pgflowq.celery_is_revoked(head.store, m.message_id, m.body),
                null::float8
            from unnest(pgflowq.lease_messages(
                head.store, head.lane, head.due_at,
                case head.lane when 'suspect' then 1 else room end,
                make_interval(secs => lease_seconds), null, head.message_id
            )) m;
            get diagnostics taken = row_count;
            room := room - taken;
            takes_suspect := takes_suspect and not (head.lane = 'suspect' and taken > 0);
        end if;
        queue := head.name;
        due_in := extract(epoch from head.due_at) - extract(epoch from clock_timestamp());
        return next;
    end loop;
end
$$;
