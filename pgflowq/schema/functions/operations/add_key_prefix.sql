-- Up to schema version 5, Celery's messages were stored under their queue's plain name, whatever the sender's
-- global_keyprefix. This moves a batch of those to the queue with a prefix, and returns how many. Each keeps
-- its time, and a lease is recovered there like any other.
create or replace function pgflowq.add_key_prefix(plain_queue text, prefix text, batch_size integer)
returns integer
language plpgsql security definer as $$
declare
    queue constant text := prefix || plain_queue;
    moved integer;
begin
    perform pgflowq.ensure_queue(queue, 'celery');
    execute format(
        $move$
        with gone as (
            delete from %1$s where msg_id = any (array(
                select msg_id from %1$s
                where message -> 'keyprefix' is null and message #> '{properties,delivery_info,routing_key}' is not null
                order by msg_id
                limit $2
                for update
            ))
            returning *
        )
        insert into %2$s (read_ct, enqueued_at, vt, message, headers)
        select read_ct, enqueued_at, vt, message || jsonb_build_object('keyprefix', $1, 'adopted', true), headers
        from gone
        order by msg_id
        $move$,
        pgflowq.queue_table(plain_queue), pgflowq.queue_table(queue)
    ) using prefix, batch_size;
    get diagnostics moved = row_count;
    perform pgflowq.notify_at_commit(pgflowq.celery_channel(queue, false));
    return moved;
end
$$;
