-- The queues that can hold Celery's tasks. One whose table has been dropped holds none.
create or replace function pgflowq.celery_task_queues()
returns setof text
language plpgsql stable as $$
begin
    return query
    select queue_name from pgflowq.queues
    where face = 'celery' and queue_name <> 'pgflowq.transient'
        and to_regclass(pgflowq.queue_table(queue_name)) is not null
    order by queue_name;
end
$$;
