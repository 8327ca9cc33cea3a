-- The completed waits whose signal has been taken back, and the steps after them that did no work
-- because of it: those that were skipped, and maps that had no item.
create or replace function pgflowq.steps_to_ask_again(run_ids uuid[])
returns pgflowq.step_ref[]
language plpgsql stable as $$
begin
    return array(
        with recursive undone as (
            select s.run_id, s.step_id
            from pgflowq.run_steps s
            where s.run_id = any (run_ids) and s.status = 'completed'
                and (select kind from pgflowq.steps where step_id = s.step_id) = 'wait'
                and not exists (
                    select from pgflowq.signals where run_id = s.run_id and step_id = s.step_id
                    offset 0
                )
            union
            select s.run_id, s.step_id
            from undone u,
                lateral (select * from pgflowq.steps where step_id = u.step_id offset 0) d,
                lateral (
                    select * from pgflowq.run_steps
                    where run_id = u.run_id
                        and step_id = any (d.sole_dependents || d.shared_dependents)
                    offset 0
                ) s
            where s.status = 'skipped' or s.total_tasks = 0
        )
        select (run_id, step_id)::pgflowq.step_ref from undone
    );
end
$$;
