-- Deletes a queue's waiting messages, and counts them. With `forget`, the queue and its bindings
-- go too. A PGMQ table is never dropped: that would wait for every open enqueue.
create or replace function pgflowq.celery_purge_queue(queue text, forget boolean)
returns bigint
language plpgsql security definer as $$
declare
    place record := pgflowq.celery_place(queue);
begin
    if place.store is null then
        return 0;
    end if;
    delete from pgflowq.celery_queues where forget and queue_name = queue;
    return pgflowq.celery_clear_lanes(place.store, place.prefix);
end
$$;
