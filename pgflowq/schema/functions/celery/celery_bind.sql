-- Binds a queue to an exchange, or with no pattern unbinds it.
create or replace function pgflowq.celery_bind(queue text, source text, key text, key_pattern text)
returns void
language plpgsql security definer as $$
begin
    if key_pattern is null then
        delete from pgflowq.celery_bindings
        where exchange = source and binding_key = key and queue_name = queue;
    else
        insert into pgflowq.celery_bindings (exchange, binding_key, queue_name, pattern)
        select source, key, queue_name, key_pattern
        from pgflowq.celery_queues
        where queue_name = queue
        for key share
        on conflict do nothing;
    end if;
end
$$;
