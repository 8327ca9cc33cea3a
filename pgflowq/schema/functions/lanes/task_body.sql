-- The body of a task's message. It names the task, and the task's row says the rest. Only a map's later
-- items spell out their index: the body is written to the WAL twice, and most tasks are not those.
create or replace function pgflowq.task_body(run_id uuid, step_id integer, task_index integer)
returns jsonb
language sql stable
return case task_index
    when 0 then jsonb_build_object('run_id', run_id, 'step_id', step_id)
    else jsonb_build_object('run_id', run_id, 'step_id', step_id, 'task_index', task_index)
end;
