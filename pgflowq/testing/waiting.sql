-- name: waits
-- The one that would end first comes first, and those that never end by themselves come last.
select w.run_id::text, w.step_id, case when not w.is_step then w.task_index end, w.name collate "default",
    d.flow_name, d.step_name, w.kind = 'signal', w.due_at is not null
from pgflowq.runs r join pgflowq.waits w using (run_id) join pgflowq.steps d using (step_id)
where %(run)s in (r.run_id, r.root_run_id) and w.kind <> 'runs' and (w.is_step or exists (
    select
    from pgflowq.unfinished_tasks(w.run_id, w.step_id, int4multirange(int4range(w.task_index, w.task_index, '[]')))
    where status = 'queued'
))
order by w.due_at nulls last, w.run_id, w.step_id, w.task_index, w.name;

-- name: skip_timeout
update pgflowq.waits set due_at = now() where run_id = %(run_id)s and step_id = %(step_id)s;

-- name: expire_waits
select pgflowq.expire_waits();

-- name: skip_handlers_wait
-- Ends it as place_ended_waits does once it is due.
select pgflowq_engine.end_waits(array_agg(
    pgflowq_engine.ending_of(w, case kind when 'sleep' then 'completed' else 'failed' end)
))::text
from pgflowq.waits w
where (run_id, step_id, task_index, name) = (%(run_id)s, %(step_id)s, %(task_index)s, %(name)s);

-- name: awaited_signals
select distinct r.flow_name, c.name
from pgflowq.runs r join pgflowq.checkpoints c using (run_id)
where %(run)s in (r.run_id, r.root_run_id) and c.kind = 'signal';
