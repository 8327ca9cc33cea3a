-- Tells a worker's scheduler what to do next. It returns the database's time (or `horizon`, if that
-- is given), the names of the worker's workflows that are due by then, the time at which the next
-- one is due, and the number of definitions that list this worker in `held_by`.
--
-- A scheduler asks at least every five seconds, so `next_at` is null if it is over ten seconds away.
-- A schedule that is not about to fire is therefore never read.
create or replace function pgflowq.find_due_workflows(
    worker uuid, horizon timestamptz,
    out checked_at timestamptz, out due text[], out next_at timestamptz, out held bigint
)
language plpgsql security definer as $$
declare
    this_worker pgflowq.workers := (select w from pgflowq.workers w where worker_id = worker);
begin
    checked_at := coalesce(horizon, clock_timestamp());
    due := array(
        select workflow_name from pgflowq.workflows w
        where not paused and retired_at is null and next_fire_at <= checked_at
            -- Those of a flow that no worker has stay due, and this passes over them far faster.
            and flow_name = any (array(
                select flow_name from pgflowq.flow_versions where version_id = any (this_worker.version_ids)
                union
                select flow_name from pgflowq.steps where step_id = any (this_worker.step_ids)
            ))
            and pgflowq.can_fire(this_worker, w)
        order by next_fire_at
    );
    select next_fire_at into next_at from pgflowq.workflows w
    where not paused and retired_at is null
        and next_fire_at > checked_at and next_fire_at <= checked_at + interval '10s'
        and pgflowq.can_fire(this_worker, w)
    order by next_fire_at
    limit 1;
    select count(*) into held from pgflowq.workflows
    where version_id is not null and worker = any (held_by);
end
$$;
