-- A worker's view of the schedules: the time, its workflows that are due by then (or by `horizon`),
-- when the next one will be, and how many definitions it holds.
create or replace function pgflowq.due_workflows(
    worker uuid, horizon timestamptz,
    out checked_at timestamptz, out due jsonb, out next_at timestamptz, out held bigint
)
language plpgsql security definer as $$
declare
    own_row pgflowq.workers := (select w from pgflowq.workers w where worker_id = worker);
begin
    checked_at := coalesce(horizon, clock_timestamp());
    select
        jsonb_agg(pgflowq.workflow_json(w) order by next_fire_at)
            filter (where not paused and next_fire_at <= checked_at),
        min(next_fire_at) filter (where not paused and next_fire_at > checked_at),
        count(*) filter (where worker = any (held_by))
    into due, next_at, held
    from pgflowq.workflows w
    where pgflowq.can_fire(own_row, w);
end
$$;
