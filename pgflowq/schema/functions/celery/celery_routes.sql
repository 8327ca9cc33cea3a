-- The queues that a message reaches. The nameless exchange leads to the queue named by the key.
create or replace function pgflowq.celery_routes(source text, key text)
returns table (queue text, transient_id bigint, message_ttl interval)
language plpgsql stable security definer as $$
declare
    source_kind text := (select kind from pgflowq.celery_exchanges where exchange = source);
    names text[];
begin
    if source = '' then
        names := array[key];
    elsif source_kind in ('topic', 'fanout') then
        -- In a pattern every word follows a dot, which lets `a.#` match `a`.
        select array_agg(queue_name) into names
        from pgflowq.celery_bindings
        where exchange = source
            and (source_kind = 'fanout' or coalesce('.' || nullif(key, ''), '') ~ pattern);
    else
        select array_agg(queue_name) into names
        from pgflowq.celery_bindings
        where exchange = source and binding_key = key;
    end if;

    return query
    select q.queue_name, q.transient_id, q.message_ttl
    from pgflowq.celery_queues q
    where q.queue_name = any (names);
end
$$;
