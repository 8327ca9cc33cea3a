-- name: schemas
-- A row for each version that may serve the run, the newest first, with the schemas of those steps
-- that are certain to take the payload. There is none if the signal comes too late.
select (
    select coalesce(jsonb_object_agg(d.step_name, taker.schemas), '{}')::text
    from jsonb_each(spec -> 'payload_schemas') as taker (step_name, schemas)
        join pgflowq.steps d on d.version_id = v.version_id and d.step_name = taker.step_name
    where (r.selected_steps is null or d.step_name = any (r.selected_steps))
        and (d.if_pattern is null or given.outputs @> d.if_pattern)
        and (
            d.if_not_pattern is null
            or d.if_not_pattern - wait.step_name = '{}' and not given.outputs @> d.if_not_pattern
        )
        and not exists (
            select from pgflowq.step_states s
            where s.run_id = r.run_id and s.step_name = d.step_name and s.finished_at is not null
        )
)
from pgflowq.runs r
    join pgflowq.step_states wait using (run_id)
    join pgflowq.flow_versions v on v.flow_name = r.flow_name
    cross join jsonb_array_elements(v.graph -> 'steps') spec
    cross join jsonb_build_object(%(name)s::text, %(payload)s::jsonb) as given (outputs)
where r.run_id = %(run_id)s and wait.step_name = %(name)s and wait.finished_at is null
    and (v.version_id >= r.version_id or v.version_id in (
        select unnest(version_ids) from pgflowq.worker_states where is_live
    ))
    and spec ->> 'name' = wait.step_name and spec ->> 'kind' = 'wait'
order by v.version_id desc;

-- name: other_waits
-- The names of the run's steps that wait, and of the signals that its handlers have stopped for. There are
-- none if a handler has already waited for this name.
select distinct wait.name
from pgflowq.runs r join pgflowq.steps d using (version_id), lateral (
    select d.step_name where d.kind = 'wait'
    union all
    select name from pgflowq.open_waits(r.run_id, d.step_id, 100) where kind = 'signal'
) wait (name)
where run_id = %(run_id)s and not exists (
    select from pgflowq.checkpoints where run_id = %(run_id)s and name = %(name)s and kind = 'signal'
);

-- name: send
select pgflowq.signal(run_id, %(name)s::text, %(payload)s::jsonb) from pgflowq.runs where run_id = %(run_id)s;
