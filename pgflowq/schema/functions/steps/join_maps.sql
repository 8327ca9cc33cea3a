-- The endings of those maps that have no task left to wait for, or have outgrown their limit.
create or replace function pgflowq.join_maps(maps pgflowq.step_ref[])
returns pgflowq.step_ending[]
language plpgsql stable as $$
declare
    largest integer := (select max_joined_bytes from pgflowq.settings where only_row);
begin
    return array(
        select case
            when s.output_bytes > largest then pgflowq.ending_by_mode(
                m.run_id, m.step_id, 'fail', null,
                format('the joined output is larger than the limit (max_joined_bytes) of %s bytes', largest)
            )
            else (
                m.run_id, m.step_id, 'completed',
                case when (select batch_size from pgflowq.steps where step_id = m.step_id) is null then (
                    select coalesce(jsonb_agg(output), '[]')
                    from (
                        select output from pgflowq.run_tasks
                        where run_id = m.run_id and step_id = m.step_id
                        order by task_index
                    ) in_order
                ) else (
                    -- A batch that has no results, as when it was skipped, gives a null for each item.
                    select coalesce(jsonb_agg(result order by task_index, ordinality), '[]')
                    from pgflowq.run_tasks t, lateral (
                        select jsonb_typeof(t.output) = 'array'
                    ) batch (has_results), jsonb_array_elements(
                        case when has_results then t.output else t.input end
                    ) with ordinality, lateral (select case when has_results then value end) r (result)
                    where t.run_id = m.run_id and t.step_id = m.step_id
                ) end,
                null, null, null, false
            )::pgflowq.step_ending
        end
        from unnest(maps) m, lateral (
            select * from pgflowq.run_steps where run_id = m.run_id and step_id = m.step_id offset 0
        ) s
        where s.status = 'started' and (s.remaining_tasks = 0 or s.output_bytes > largest)
    );
end
$$;
