-- Creates again the tables of queues that were dropped by hand while they were in use.
create or replace function pgflowq.celery_restore_tables()
returns void
language plpgsql security definer as $$
begin
    perform pgflowq.ensure_queue(queue_name, 'celery')
    from (
        select queue_name from pgflowq.queues where face = 'celery'
        union
        select queue_name from pgflowq.celery_queues where transient_id is null
    ) known
    where to_regclass(pgflowq.queue_table(queue_name)) is null;
end
$$;
