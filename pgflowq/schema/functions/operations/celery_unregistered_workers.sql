-- Counts the Celery workers that send no heartbeat, because an earlier release runs them. Each shows only
-- by its queue for remote control, which does not say what it serves.
create or replace function pgflowq.celery_unregistered_workers()
returns bigint
language plpgsql stable security definer as $$
begin
    return (
        select count(*)
        from pgflowq.celery_exchanges e
        join pgflowq.celery_bindings b using (exchange)
        join pgflowq.celery_queues q using (queue_name)
        where e.kind = 'fanout' and e.exchange like '%.pidbox' and q.expires_at > now() and not exists (
            -- That queue outlasts its worker by some seconds.
            select from pgflowq.celery_workers w
            where starts_with(q.queue_name, w.key_prefix || w.node || '.')
                and w.expires_at > now() - interval '30s'
        )
    );
end
$$;
