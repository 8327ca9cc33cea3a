-- Lists the workflows, or only the one named, each with its latest run, its latest firing, and
-- whether a serving worker would fire it.
create or replace function pgflowq.workflow_states(only_name text default null)
returns table (
    definition jsonb, has_worker boolean, usual_environment text,
    last_run_id uuid, last_status text, last_run_at timestamptz, awaited_commit text,
    last_outcome text, last_reason text
)
language plpgsql stable security definer as $$
declare
    names text[] := array[only_name];
begin
    if only_name is null then
        names := array(select workflow_name from pgflowq.workflows);
    end if;
    return query
    select pgflowq.workflow_json(w),
        coalesce(scheduler.is_serving, false), scheduler.environment,
        run.run_id, run.status::text, run.started_at, pgflowq.awaited_commit(run.run_id),
        firing.outcome, firing.reason
    from pgflowq.workflows w
    left join lateral (
        select s.worker_id is not null as is_serving, k.environment
        from pgflowq.workers k left join pgflowq.serving_workers s using (worker_id)
        where pgflowq.can_fire(k, w)
        order by is_serving desc, k.started_at desc
        limit 1
    ) scheduler on true
    left join lateral (
        -- A run that was fired and has been deleted leaves only its time. It still counts, or an
        -- older failure, which is kept for longer, would pass for the latest run.
        select r.run_id, r.status, coalesce(r.started_at, latest.fired_at) as started_at
        from (
            (
                select run_id, null::timestamptz as fired_at from pgflowq.runs
                where workflow_name = w.workflow_name order by run_id desc limit 1
            )
            union all
            select run_id, fired_at from pgflowq.firings
            where workflow_name = w.workflow_name and outcome = 'started'
            order by run_id desc limit 1
        ) latest left join pgflowq.runs r using (run_id)
    ) run on true
    left join lateral (
        select f.outcome, f.reason from pgflowq.firings f
        where f.workflow_name = w.workflow_name
        order by f.firing_id desc
        limit 1
    ) firing on true
    where w.retired_at is null and w.workflow_name = any (names)
    order by w.workflow_name;
end
$$;
