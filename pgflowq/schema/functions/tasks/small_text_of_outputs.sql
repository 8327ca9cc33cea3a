-- The outputs of a run's completed steps as a JSON object by name, or null if any is not small.
-- It returns a table of one row, because only then is it inlined in its caller's plan.
create or replace function pgflowq.small_text_of_outputs(run uuid, step_ids integer[])
returns table (outputs text)
language sql stable
begin atomic
    select case when count(*) = count(output)
        then '{' || coalesce(string_agg('"' || step_name || '":' || output, ','), '') || '}'
    end
    from (
        select (select step_name from pgflowq.steps where step_id = s.step_id),
            pgflowq.small_text(output) as output
        from pgflowq.run_steps s
        where run_id = run and step_id = any (step_ids) and status = 'completed'
        offset 0
    ) completed;
end;
