-- The steps that these runs went on without because they failed, the maps that did so with an item, and the
-- steps whose subflows have any of those.
create or replace function pgflowq.steps_skipped_for_failing(root_ids uuid[])
returns pgflowq.step_ref[]
language plpgsql stable as $$
begin
    return array(
        with recursive found (run_id, step_id) as (
            select run_id, step_id from pgflowq.run_steps s
            where run_id = any (pgflowq.with_descendants(root_ids)) and (
                skip_reason = 'handler_failed' or status = 'completed' and exists (
                    select from pgflowq.run_tasks
                    where run_id = s.run_id and step_id = s.step_id and status = 'failed' offset 0
                )
            )
            union
            select t.run_id, t.step_id
            from found f, lateral (select * from pgflowq.runs where run_id = f.run_id offset 0) r, lateral (
                select run_id, step_id from pgflowq.run_tasks
                where run_id = r.parent_run_id and step_id = r.parent_step_id
                    and task_index = r.parent_task_index and child_run_id = r.run_id
                offset 0
            ) t
        )
        select (run_id, step_id)::pgflowq.step_ref from found
    );
end
$$;
