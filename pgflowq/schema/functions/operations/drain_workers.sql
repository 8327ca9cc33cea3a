-- Asks workers to stop claiming, finish their tasks and exit. Each learns of it at its next
-- heartbeat. The rows are locked in order of id, so that two callers cannot deadlock.
create or replace function pgflowq.drain_workers(worker_ids uuid[])
returns setof uuid
language plpgsql security definer as $$
begin
    return query
    update pgflowq.workers set drain_requested = true
    where worker_id = any (array(
        select worker_id from pgflowq.workers
        where worker_id = any (worker_ids) and status <> 'stopped'
        order by worker_id
        for no key update
    ))
    returning worker_id;

    return query
    update pgflowq.celery_workers set drain_requested = true
    where worker_id = any (array(
        select worker_id from pgflowq.celery_workers
        where worker_id = any (worker_ids) and status <> 'stopped'
        order by worker_id
        for no key update
    ))
    returning worker_id;
    if found then
        perform pgflowq.notify_at_commit('pgflowq.celery_workers');
    end if;
end
$$;
