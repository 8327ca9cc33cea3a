-- name: waits
select d.step_name, w.*
from (select * from pgflowq.runs where run_id = %(run_id)s) r
    join pgflowq.steps d using (version_id),
    pgflowq.open_waits(r.run_id, d.step_id, %(most)s) w
where exists (select from pgflowq.waits where run_id = %(run_id)s and not is_step)
order by d.position, w.task_index
limit %(most)s;

-- name: unreached
select step_name, task_index, d.kind = 'map', name
from pgflowq.unreached_checkpoints u, lateral (
    select step_name, kind from pgflowq.steps where step_id = u.step_id offset 0
) d, lateral (
    select kind from pgflowq.checkpoints
    where run_id = u.run_id and step_id = u.step_id and task_index = u.task_index and name = u.name offset 0
) c
where run_id = %(run_id)s and c.kind <> 'timeout'
order by step_id, task_index, name
limit %(most)s;

-- name: tasks
-- Each step that has checkpoints, with the task whose checkpoints are shown. Of a map, that is the
-- chosen item, or else the first that waits, that has failed, or that has any.
select step_name, step_id, kind = 'map', case when kind <> 'map' then 0 else coalesce(
    %(item)s::integer,
    (select task_index from pgflowq.open_waits(%(run_id)s, d.step_id, 1)),
    (
        select min(task_index) from pgflowq.step_tasks
        where run_id = %(run_id)s and step_id = d.step_id and status = 'failed' and finished_at is not null and exists (
            select from pgflowq.failed_attempts where run_id = %(run_id)s and step_id = d.step_id
        )
    ),
    stored.task_index
) end
from pgflowq.steps d, lateral (
    select task_index from pgflowq.checkpoints where run_id = %(run_id)s and step_id = d.step_id
    order by task_index limit 1
) stored
where version_id = (select version_id from pgflowq.runs where run_id = %(run_id)s)
order by position;

-- name: count
select count(*) from pgflowq.checkpoints
where run_id = %(run_id)s and step_id = %(step_id)s and task_index = %(task)s;

-- name: checkpoints
-- No index gives this order, since it would cost every checkpoint. A task has at most 50,000 to sort,
-- and only the values of those that are chosen are read.
select event_id, name, kind, status, started_at, finished_at, due_at, remaining_runs,
    cardinality(child_run_ids),
    case
        when status <> 'completed' or kind = 'sleep' then null
        when pg_column_size(value) > %(largest)s::integer then ''
        else left(value::text, %(characters)s)
    end,
    case when status = 'failed' then case kind
        when 'timeout' then 'it expired'
        when 'runs' then left(
            coalesce(value ->> 'refusal', value ->> 'error', 'a child run was cancelled'), %(characters)s
        )
    end end
from (
    select * from pgflowq.checkpoints
    where run_id = %(run_id)s and step_id = %(step_id)s and task_index = %(task)s
        and (%(before)s::bigint is null or event_id < %(before)s)
        and (%(name)s::text is null or name = %(name)s)
        and (%(status)s::text is null or status = %(status)s)
    order by event_id desc
    limit %(most)s
) latest
order by event_id;

-- name: children
select child.place - 1, r.run_id::text, r.flow_name, r.status, left(r.error, 200)
from unnest((
        select child_run_ids from pgflowq.checkpoints
        where run_id = %(run_id)s and step_id = %(step_id)s and task_index = %(task)s and name = %(name)s
    )) with ordinality as child (run_id, place),
    -- `offset 0` keeps this a lookup by key for each child, which stops at the limit.
    lateral (
        select run_id, flow_name, status, error from pgflowq.runs where run_id = child.run_id offset 0
    ) r
where child.place > %(start)s and (%(status)s::text is null or r.status = %(status)s)
order by child.place
limit %(most)s;

-- name: stream
select item_id, (select step_name from pgflowq.steps where step_id = i.step_id), task_index, attempt,
    emitted_at,
    case when pg_column_size(value) > %(largest)s::integer then '' else left(value::text, %(characters)s) end
from (
    select * from pgflowq.stream_items
    where run_id = %(run_id)s and (%(before)s::bigint is null or item_id < %(before)s)
    order by item_id desc
    limit %(most)s
) i
order by item_id;

-- name: stream_length
select coalesce(max(item_id), 0) from pgflowq.stream_items where run_id = %(run_id)s;
