-- name: newest_run
select run_id from pgflowq.runs order by run_id desc limit 1

-- name: first_unfinished_run
select run_id from pgflowq.runs where status = 'started' and run_id >= %s order by run_id limit 1

-- name: start_task
select pgflowq.start_flow(%s, jsonb_build_object('number', %s::integer))

-- name: outputs
select output
from unnest(%s::uuid[]) with ordinality as wanted (run_id, place)
join pgflowq.runs using (run_id)
where status = 'completed'
order by place

-- name: queued
select (runs.input ->> 'number')::integer
from pgflowq.runs
join pgflowq.step_tasks as tasks using (run_id)
join pgmq.q_default as messages on messages.msg_id = tasks.message_id
where tasks.status = 'queued'
