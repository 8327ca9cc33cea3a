-- name: waits
-- The one that would end first comes first, and those that never end by themselves come last.
with family as (select run_id, flow_name from pgflowq.runs where %(run)s in (run_id, root_run_id))
select run_id::text, step_id, task_index, name, flow_name, step_name, is_for_signal, ends_at is not null
from (
    select run_id, step_id, null::integer as task_index, s.step_name as name, r.flow_name, s.step_name,
        true as is_for_signal, s.expires_at as ends_at
    from family r join pgflowq.step_states s using (run_id) join pgflowq.steps d using (step_id)
    where s.status = 'started' and d.kind = 'wait'
    union all
    select run_id, step_id, task_index, c.name collate "default", r.flow_name, t.step_name,
        c.kind = 'signal', c.due_at
    from family r join pgflowq.checkpoints c using (run_id)
        join pgflowq.step_tasks t using (run_id, step_id, task_index)
    where c.status = 'started' and c.kind in ('sleep', 'signal', 'timeout') and t.status = 'queued'
) wait
order by ends_at nulls last, run_id, step_id, task_index, name;

-- name: skip_timeout
update pgflowq.run_steps set expires_at = now() where run_id = %(run_id)s and step_id = %(step_id)s;

-- name: expire_waits
select pgflowq.expire_waits();

-- name: skip_handlers_wait
-- Ends it as pgflowq.place_ended_waits does once it is due.
with ended as (
    update pgflowq.checkpoints
    set status = case kind when 'sleep' then 'completed' else 'failed' end, due_at = now(), finished_at = now()
    where (run_id, step_id, task_index, name) = (%(run_id)s, %(step_id)s, %(task_index)s, %(name)s)
        and status = 'started'
    returning (run_id, step_id, task_index)::pgflowq.task_ref as task
)
select pgflowq.wake_tasks(array_agg(task)) from ended;

-- name: awaited_signals
select distinct r.flow_name, c.name
from pgflowq.runs r join pgflowq.checkpoints c using (run_id)
where %(run)s in (r.run_id, r.root_run_id) and c.kind = 'signal';
