-- Sends a message down one of celery_routes' routes. It reads no table, so it also works in a
-- caller's transaction whose snapshot is older than the queue. With a sender, and a number that
-- rises with each of its messages, it is safe to repeat.
create or replace function pgflowq.celery_send(
    queue text, body jsonb, lane text default '', due_at timestamptz default null,
    ttl interval default null, transient_id bigint default null,
    sender_id uuid default null, send_number integer default null
)
returns void
language plpgsql security definer as $$
begin
    if sender_id is not null and not pgflowq.celery_is_new_send(sender_id, queue, send_number) then
        return;
    end if;
    if ttl is not null then
        body := body
            || jsonb_build_object('expires_at', extract(epoch from clock_timestamp() + ttl));
    end if;
    if transient_id is not null then
        perform pgflowq.notify_at_commit(pgflowq.celery_channel(queue, true));
        queue := 'pgflowq.transient';
        lane := transient_id || ':' || lane;
    end if;
    perform pgflowq.send_messages(queue, array[body], array[lane], array[due_at]);
end
$$;
