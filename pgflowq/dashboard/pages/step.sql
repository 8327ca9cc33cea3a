-- name: step
select queue_name, max_attempts, timeout, batch_size, error, traceback, expires_at, cascades,
    has_worker, left(if_pattern::text, 2000) as if_pattern,
    left(if_not_pattern::text, 2000) as if_not_pattern,
    (select paused from pgflowq.queues where queue_name = s.queue_name) as is_paused,
    (select sent_at from pgflowq.signals where run_id = %(run_id)s and step_id = s.step_id)
        as signalled_at,
    array(
        select limit_name || coalesce(' (cost: ' || coalesce(cost_field, nullif(cost, 1)::text) || ')', '')
        from pgflowq.step_limits where step_id = s.step_id order by position
    ) as limits
from run_steps s
where step_id = %(step_id)s;

-- name: task
select t.task_index, t.status, t.attempts, t.lost_leases, t.message_id, t.child_run_id,
    t.queued_at, w.hostname, w.pid
from pgflowq.step_tasks t left join pgflowq.workers w using (worker_id)
where t.run_id = %(run_id)s and t.step_id = %(step_id)s and t.task_index = %(task)s;

-- name: attempts
select a.attempt, a.failed_at, a.error, a.traceback, w.hostname, w.pid, count(*) over () as total
from pgflowq.failed_attempts a left join pgflowq.workers w using (worker_id)
where a.run_id = %(run_id)s and a.step_id = %(step_id)s and a.task_index = %(task)s
order by a.failed_at desc
limit 20;

-- name: item_phases
-- A map's items, for the two statements below. A phase tells the ways of being `queued` apart.
select t.*, p.phase from pgflowq.step_tasks t, lateral (
    select case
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
    offset 0 -- Without it the planner would work the phase out again wherever it is used.
) p
where run_id = %(run_id)s and step_id = %(step_id)s;

-- name: cells
-- A map of any width as a few cells, each for a stretch of items.
select min(task_index) as first, max(task_index) as last,
    count(*) filter (where phase = 'queued') as queued,
    count(*) filter (where phase = 'waiting') as waiting,
    count(*) filter (where phase = 'retrying') as retrying,
    count(*) filter (where status = 'started') as started,
    count(*) filter (where status = 'completed') as completed,
    count(*) filter (where status = 'failed') as failed,
    count(*) filter (where status = 'skipped') as skipped,
    count(*) filter (where status = 'cancelled') as cancelled
from item_phases
group by task_index / %(cell_size)s
order by first;

-- name: items
select task_index, phase, left(error, 120) as error,
    case when pg_column_size(input) <= %(largest)s then left(input::text, 121) end as item,
    coalesce(finished_at, now()) - started_at as duration
from (
    select * from item_phases
    where task_index >= %(start)s and (%(only)s::text is null or phase = %(only)s)
    order by task_index
    limit %(limit)s
) page
order by task_index;
