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
