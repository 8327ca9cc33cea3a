-- Keeps a transient queue for `life` from now on behalf of `holder`, creating it if need be.
-- It lasts until the last of its holds ends, so a life of zero releases the hold. A queue that is
-- durable already stays so.
create or replace function pgflowq.celery_hold_queue(
    queue text, holder text, life interval, ttl interval, out transient boolean, out created boolean
)
language plpgsql security definer as $$
begin
    insert into pgflowq.celery_queues as q (queue_name, transient_id, holds, expires_at, message_ttl)
    values (
        queue, nextval('pgflowq.celery_transient_ids'),
        jsonb_build_object(holder, now() + life), now() + life, ttl
    )
    on conflict (queue_name) do update
    set message_ttl = ttl, (holds, expires_at) = (
        select jsonb_object_agg(key, value), max(value::timestamptz)
        from jsonb_each_text(q.holds || excluded.holds)
        where key = holder or value::timestamptz > now()
    )
    where q.transient_id is not null
    -- The row has the id that was just drawn only if it was inserted.
    returning q.transient_id = currval('pgflowq.celery_transient_ids') into created;
    transient := found;

    if created then
        perform pgflowq.ensure_queue('pgflowq.transient', 'celery');
    end if;
    delete from pgflowq.celery_queues where queue_name = queue and expires_at <= now();
end
$$;
