-- A payload that was too large to come with the claim, or that a map's tasks share: the task's
-- `item`, the run's `input`, or the `outputs` of the named steps. Null if it no longer exists.
create or replace function pgflowq.task_payload(
    run uuid, step integer, task integer, part text, step_names text[]
)
returns text
language plpgsql stable security definer as $$
begin
    if part = 'item' then
        return (
            select input::text from pgflowq.run_tasks
            where run_id = run and step_id = step and task_index = task
        );
    elsif part = 'input' then
        return pgflowq.step_source(run, null)::text;
    end if;
    -- Joined as text, since several outputs together may be more than jsonb can hold.
    return (
        select '{' || coalesce(string_agg(format('"%s":%s', step_name, output), ','), '') || '}'
        from pgflowq.steps d, lateral (
            select output from pgflowq.run_steps
            where run_id = run and step_id = d.step_id and status = 'completed' offset 0
        ) s
        where d.version_id = (select version_id from pgflowq.steps where step_id = step)
            and step_name = any (step_names)
    );
end
$$;
