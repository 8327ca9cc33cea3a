-- Returns those of the named workflows that are still due by `horizon` and are this worker's to fire.
create or replace function pgflowq.read_due_workflows(worker uuid, names text[], horizon timestamptz)
returns setof jsonb
language plpgsql stable security definer as $$
declare
    this_worker pgflowq.workers := (select w from pgflowq.workers w where worker_id = worker);
begin
    return query
    select pgflowq.workflow_json(found_by_name.w)
    from unnest(names) wanted,
        lateral (select w from pgflowq.workflows w where workflow_name = wanted offset 0) found_by_name
    where not (w).paused and (w).next_fire_at <= horizon and pgflowq.can_fire(this_worker, w);
end
$$;
