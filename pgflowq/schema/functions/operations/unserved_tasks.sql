-- Counts the waiting tasks that no serving worker would claim, by step, pinned commit and environment.
-- A paused queue shows no such tasks. `has_worker` says whether the queue has any worker, and
-- `serves_environment` whether one of those takes the runs of that environment.
create or replace function pgflowq.unserved_tasks()
returns table (
    queue text, flow_name text, step_name text, version_id integer, pinned_commit text,
    environment text, has_worker boolean, serves_environment boolean, tasks bigint, is_due boolean
)
language plpgsql security definer as $$
declare
    serving pgflowq.serving_workers[];
    stuck record;
begin
    for queue in
        select q.queue_name from pgflowq.queues q
        where q.face = 'flows' and to_regclass(pgflowq.queue_table(q.queue_name)) is not null
        order by q.queue_name
    loop
        serving := array(select w from pgflowq.serving_workers w where queue = any (w.queues));
        has_worker := cardinality(serving) > 0;
        for stuck in
            with worker as materialized (
                select w.git_commit, w.pinned_only, w.environment,
                    (select jsonb_object_agg(id, true) from unnest(w.step_ids) id) as steps
                from unnest(serving) w
            )
            select l.step_id, l.commit, l.environment, array_agg(l.lane) as lanes,
                min(l.due_at) <= now() as is_due
            from (
                select lane, due_at, nullif(split_part(lane, ':', 4), '') as commit,
                    pgflowq.attribute_of_lane(lane, 'environment') as environment,
                    pgflowq.step_of_lane(lane) as step_id
                from pgflowq.waiting_lanes(queue)
            ) l
            where l.step_id is not null and not exists (
                select from worker w
                where pgflowq.can_serve_lane(l.lane, w.steps, w.git_commit, w.pinned_only, w.environment)
            )
            group by 1, 2, 3
            order by 1, 2, 3
        loop
            execute format(
                $count$
                select count(*) from %s
                where headers -> 'leased' is null
                    and split_part(headers ->> 'lane', E'\t', -1) = any ($1)
                $count$,
                pgflowq.queue_table(queue)
            ) into tasks using stuck.lanes;
            return query
            select queue, d.flow_name, d.step_name, d.version_id, stuck.commit, stuck.environment, has_worker,
                exists (select from unnest(serving) w where (w.environment <> stuck.environment) is not true),
                tasks, stuck.is_due
            from pgflowq.steps d where d.step_id = stuck.step_id and tasks > 0;
        end loop;
    end loop;
end
$$;
