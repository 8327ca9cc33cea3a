-- Clients of schema version 5 ignored global_keyprefix, and sent to the queue's plain name. This
-- moves a batch of their messages that are due to the queue with the prefix, and says whether there
-- may be more. Later clients write their prefix, even an empty one, into every message, so the
-- messages of an app that really has no prefix stay where they are.
create or replace function pgflowq.celery_adopt(prefix text, plain_queue text, batch_size integer)
returns boolean
language plpgsql security definer as $$
declare
    queue text := prefix || plain_queue;
    moved integer;
begin
    if (pgflowq.celery_place(queue)).store is distinct from queue or not exists (
        select from pgflowq.queues where queue_name = plain_queue and face = 'celery' and not paused
    ) then
        return false;
    end if;

    -- A lease that has run out moves too, and is then recovered like any other.
    execute format(
        $move$
        with gone as (
            delete from %1$s where msg_id = any (array(
                select msg_id from %1$s
                where vt <= clock_timestamp() and message -> 'keyprefix' is null
                    and message #> '{properties,delivery_info,routing_key}' is not null
                order by msg_id
                limit $2
                for update skip locked
            ))
            returning *
        )
        insert into %2$s (read_ct, enqueued_at, vt, message, headers)
        select read_ct, enqueued_at, vt,
            message || jsonb_build_object('keyprefix', $1, 'adopted', true), headers
        from gone
        order by msg_id
        $move$,
        pgflowq.queue_table(plain_queue), pgflowq.queue_table(queue)
    ) using prefix, batch_size;
    get diagnostics moved = row_count;
    if moved > 0 then
        perform pgflowq.notify_at_commit(pgflowq.celery_channel(queue, false));
    end if;
    return moved = batch_size;
end
$$;
