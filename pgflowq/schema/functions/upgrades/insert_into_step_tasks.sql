-- The twin of insert_into_step_states.
create or replace function pgflowq.insert_into_step_tasks()
returns trigger
language plpgsql as $$
begin
    insert into pgflowq.run_tasks (run_id, step_id, task_index, queue_name, lane, message_id)
    values (new.run_id, new.step_id, new.task_index, new.queue_name, new.lane, new.message_id);
    return new;
end
$$;
