-- Where a queue's messages are: the PGMQ queue that stores them, and how their lanes begin.
-- Transient queues all share one PGMQ queue, and each has the lanes that begin with its id.
-- Both are null if there is no such queue.
create or replace function pgflowq.celery_place(queue text, out store text, out prefix text)
language plpgsql stable as $$
begin
    select 'pgflowq.transient', transient_id || ':' into store, prefix
    from pgflowq.celery_queues
    where queue_name = queue and transient_id is not null;
    if not found then
        select queue, '' into store, prefix
        from pgflowq.queues
        where queue_name = queue and face = 'celery';
    end if;
end
$$;
