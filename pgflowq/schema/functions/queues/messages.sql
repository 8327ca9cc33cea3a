-- Sending, reading and deleting messages, for flows and Celery alike.

-- Sends messages and returns their ids, in order. A null time means now.
create or replace function pgflowq.send_messages(
    queue text, bodies jsonb[], lanes text[], due_at timestamptz[], out message_ids bigint[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.send_' || pgflowq.pgmq_name(queue) || '($1, $2, $3)'
    into message_ids using bodies, lanes, due_at;
    if '~' <= any (lanes collate "C") then
        perform pgflowq.add_turns(queue, lanes, due_at);
    end if;
end
$$;

-- Deletes messages for good. With tokens, only those whose lease is still the caller's.
create or replace function pgflowq.delete_messages(
    queue text, message_ids bigint[], lease_tokens integer[] default null
)
returns void
language plpgsql as $$
begin
    execute 'select pgflowq_queues.delete_' || pgflowq.pgmq_name(queue) || '($1, $2)'
    using message_ids, lease_tokens;
end
$$;

-- Moves leased messages out of their queue, each with the reason why.
create or replace function pgflowq.move_to_dead_letters(
    queue text, message_ids bigint[], lease_tokens integer[], reasons text[]
)
returns void
language plpgsql security definer as $$
begin
    execute format(
        $move$
        with removed as (
            delete from %s m
            using unnest($1, $2, $3) as s (message_id, lease_token, reason)
            where m.msg_id = any (array[s.message_id]) and m.read_ct = s.lease_token
            returning m.msg_id, m.message, m.headers - 'leased' - 'lost', s.reason
        )
        insert into pgflowq.dead_letters (queue_name, message_id, body, headers, reason)
        select $4, * from removed
        $move$,
        pgflowq.queue_table(queue)
    ) using message_ids, lease_tokens, reasons, queue;
end
$$;

-- When a lane's first waiting message is due, or null if it has none. `head` was its first a moment
-- ago. Starting there skips the lane's dead index entries.
create or replace function pgflowq.next_due_in_lane(
    queue text, head pgflowq.lane_head, out due_at timestamptz
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.next_' || pgflowq.pgmq_name(queue) || '($1)' into due_at using head;
end
$$;

-- The first waiting messages of each lane that are due by a time, in order, without leasing them.
-- `most` says how many of each lane. If it is null, one.
create or replace function pgflowq.peek_messages(
    queue text, lanes text[], most integer[], due_by timestamptz, out messages pgflowq.candidate[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.peek_' || pgflowq.pgmq_name(queue) || '($1, $2, $3)'
    into messages using lanes, most, due_by;
end
$$;

-- Each lane that has waiting messages, with the time at which its first is due. It costs one
-- index probe for each lane, however long they are. A paused queue shows none. With a
-- prefix, only the lanes that start with it are visited. Keyed lanes are shown as their line.
create or replace function pgflowq.waiting_lanes(queue text, prefix text default '')
returns table (lane text, due_at timestamptz)
language plpgsql as $$
begin
    return query
    select h.lane, h.due_at from pgflowq.read_lanes(queue, prefix, null) lanes,
        unnest(lanes.heads || case when lanes.has_turns then pgflowq.lines_of_queue(queue) end) h;
end
$$;
