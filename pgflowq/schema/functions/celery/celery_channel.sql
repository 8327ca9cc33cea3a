-- The channel on which a queue's messages are announced.
create or replace function pgflowq.celery_channel(queue text, transient boolean)
returns text
language plpgsql immutable security definer as $$
begin
    if transient then
        return 'pgflowq.transient.' || to_hex(hashtextextended(queue, 0));
    end if;
    return pgflowq.queue_table(queue);
end
$$;
