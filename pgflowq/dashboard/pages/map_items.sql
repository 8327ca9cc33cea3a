-- name: item_rows
-- The chosen items of a map, except those in packs. A phase tells the ways of being `queued` apart.
select t.* from unnest(%(indexes)s::integer[]) chosen, lateral (
    select task_index, error, input, started_at, finished_at, case
        when status <> 'queued' then status
        when queued_at > now() and exists (
            select from pgflowq.checkpoints
            where run_id = t.run_id and step_id = t.step_id and task_index = t.task_index
                and status = 'started'
            offset 0
        ) then 'waiting'
        when attempts > 0 then 'retrying'
        else 'queued'
    end as phase
    from pgflowq.run_tasks t
    where run_id = %(run_id)s and step_id = %(step_id)s and task_index = chosen
    offset 0 -- This keeps it a lookup by key for each item.
) t;

-- name: counts
select task_index / %(cell_size)s as cell, phase, count(*) as items from item_rows group by 1, 2;

-- name: rows
-- Each thousand items have a pack: see pgflowq.pack_items.
select task_index, phase, left(error, 120) as error,
    case when pg_column_size(input) <= %(largest)s then left(input::text, 121) end as item,
    coalesce(finished_at, now()) - started_at as duration
from (
    select * from item_rows where phase = coalesce(%(only)s, phase)
    union all
    select task_index, null, input, started_at, finished_at, 'completed'
    from pgflowq.packed_items
    where coalesce(%(only)s, 'completed') = 'completed' and run_id = %(run_id)s and step_id = %(step_id)s
        and pack_number between %(first)s / 1000 and %(last)s / 1000
        and task_index between %(first)s and %(last)s
    order by task_index
    limit %(limit)s
) page
order by task_index;

-- name: with_failed_attempts
select array(
    select distinct task_index from pgflowq.failed_attempts
    where run_id = %(run_id)s and step_id = %(step_id)s and task_index >= %(start)s
    order by task_index limit %(limit)s
) as indexes;

-- name: with_checkpoints
select array(
    select distinct task_index from pgflowq.checkpoints
    where run_id = %(run_id)s and step_id = %(step_id)s and task_index >= %(start)s
    order by task_index limit %(limit)s
) as indexes;
