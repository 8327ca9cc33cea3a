-- Retires the workflows that have been removed from a worker's app, and returns their names. They
-- have stopped firing already, because no serving worker declares them. A workflow that was defined
-- after this worker started may come from newer code than the worker's, and is left alone.
create or replace function pgflowq.retire_workflows(worker uuid, flows text[], kept text[])
returns setof text
language plpgsql security definer as $$
declare
    this_worker pgflowq.workers := (select w from pgflowq.workers w where worker_id = worker);
    removed text[] := array(
        select workflow_name from pgflowq.workflows
        where version_id is not null and retired_at is null
            and app_flows && flows and workflow_name <> all (kept)
            and coalesce(environment = this_worker.environment, true)
            and defined_at < this_worker.started_at and pgflowq.serving_among(held_by) = '{}'
    );
begin
    if removed = '{}' then
        return;
    end if;
    perform pgflowq.lock_workflows();
    -- A pinned workflow's row is kept, or the next worker of an old release would add it again.
    delete from pgflowq.workflows
    where version_id is not null and retired_at < now() - interval '30 days' and release is null;
    -- The conditions are checked again, because the first read was made without the lock.
    return query
    update pgflowq.workflows set retired_at = now(), held_by = '{}'
    where workflow_name = any (removed) and retired_at is null and version_id is not null
        and pgflowq.serving_among(held_by) = '{}'
    returning workflow_name;
end
$$;
