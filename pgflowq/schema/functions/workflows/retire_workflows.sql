-- Takes off the list the workflows that are gone from a worker's app. They have stopped firing
-- already, since no worker holds them. What was defined after the worker started may come from
-- newer code than its own, and is left alone.
create or replace function pgflowq.retire_workflows(worker uuid, flows text[], kept text[])
returns setof text
language plpgsql security definer as $$
declare
    judge pgflowq.workers := (select w from pgflowq.workers w where worker_id = worker);
    gone text[] := array(
        select workflow_name from pgflowq.workflows
        where retired_at is null and app_flows && flows and workflow_name <> all (kept)
            and coalesce(environment = judge.environment, true)
            and defined_at < judge.started_at and pgflowq.serving_among(held_by) = '{}'
    );
begin
    if gone = '{}' then
        return;
    end if;
    perform pgflowq.lock_workflows();
    -- A pinned one is remembered, or the next worker of an old release would add it again.
    delete from pgflowq.workflows where retired_at < now() - interval '30 days' and release is null;
    return query
    update pgflowq.workflows set retired_at = now(), held_by = '{}'
    where workflow_name = any (gone) and retired_at is null and version_id is not null
        and pgflowq.serving_among(held_by) = '{}'
    returning workflow_name;
end
$$;
