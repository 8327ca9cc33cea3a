-- Records a durable queue, which ensure_queue has created.
create or replace function pgflowq.celery_declare_queue(queue text, ttl interval)
returns void
language plpgsql security definer as $$
begin
    insert into pgflowq.celery_queues (queue_name, message_ttl) values (queue, ttl)
    on conflict do nothing;
    update pgflowq.celery_queues set message_ttl = ttl
    where queue_name = queue and transient_id is null and message_ttl is distinct from ttl;

    if exists (
        select from pgflowq.celery_queues where queue_name = queue and transient_id is not null
    ) then
        raise exception 'Queue "%" is transient, so it cannot be declared as durable.', queue
            using errcode = 'PQ005', hint = 'Delete it first, or declare it the same way.';
    end if;
end
$$;
