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
                (
                    select coalesce(jsonb_agg(output), '[]')
                    from (
                        select output from pgflowq.run_tasks
                        where run_id = m.run_id and step_id = m.step_id
                        order by task_index
                    ) in_order
                ),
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
