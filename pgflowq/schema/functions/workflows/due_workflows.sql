-- Tells a worker's scheduler what to do next. It returns the database's time (or `horizon`, if that
-- is given), the worker's workflows that are due by then, the time at which the next one is due,
-- and the number of definitions that list this worker in `held_by`.
create or replace function pgflowq.due_workflows(
    worker uuid, horizon timestamptz,
    out checked_at timestamptz, out due jsonb, out next_at timestamptz, out held bigint
)
language plpgsql security definer as $$
declare
    this_worker pgflowq.workers := (select w from pgflowq.workers w where worker_id = worker);
begin
    checked_at := coalesce(horizon, clock_timestamp());
    select
        jsonb_agg(pgflowq.workflow_json(w) order by next_fire_at)
            filter (where not paused and next_fire_at <= checked_at),
        min(next_fire_at) filter (where not paused and next_fire_at > checked_at),
        count(*) filter (where worker = any (held_by))
    into due, next_at, held
    from pgflowq.workflows w
    where pgflowq.can_fire(this_worker, w);
end
$$;
