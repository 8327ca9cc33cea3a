-- Splits each map's source into tasks, once: one for each item, or for each batch of them. Also
-- gives the endings of maps with nothing to run.
create or replace function pgflowq.split_maps(
    maps pgflowq.step_ref[], out tasks pgflowq.new_task[], out endings pgflowq.step_ending[]
)
language plpgsql as $$
declare
    widest integer := (select max_map_width from pgflowq.settings where only_row);
    refusals pgflowq.step_ending[];
begin
    with source as materialized (
        select m.run_id, m.step_id,
            coalesce(pgflowq.step_source(m.run_id, d.source_step_id), '[]') as items,
            d.batch_size,
            kept.*
        from unnest(maps) m,
            lateral (select source_step_id, batch_size from pgflowq.steps where step_id = m.step_id offset 0) d,
            -- A retry leaves completed items, and the subflows that it resumes, in place.
            lateral (
                select count(*) as kept_tasks,
                    count(*) filter (where status = 'completed') as done_tasks,
                    coalesce(sum(octet_length(output::text)), 0) as done_bytes
                from pgflowq.run_tasks where run_id = m.run_id and step_id = m.step_id
            ) kept
    ),
    sized as materialized (
        select *, coalesce(ceil(width::numeric / batch_size)::integer, width) as task_count
        from source,
            lateral (select case jsonb_typeof(items) when 'array' then jsonb_array_length(items) end) w (width)
    ),
    counted as (
        update pgflowq.run_steps s
        set total_tasks = m.task_count, remaining_tasks = m.task_count - m.done_tasks,
            output_bytes = m.done_bytes
        from sized m
        where s.run_id = any (array[m.run_id]) and s.step_id = m.step_id and m.width <= widest
    )
    select
        array(
            select pgflowq.ending_by_mode(run_id, step_id, 'fail', null, case
                when width is null then format('a map needs an array, not %s', jsonb_typeof(items))
                else format('the map has %s items, and the limit (max_map_width) is %s', width, widest)
            end)
            from sized where width is null or width > widest
        ),
        array(
            select (m.run_id, m.step_id, i.task_index, i.input, m.task_count)::pgflowq.new_task
            from (select * from sized where width <= widest offset 0) m, lateral (
                select (ordinality - 1)::integer, value
                from jsonb_array_elements(m.items) with ordinality where m.batch_size is null
                union all
                select ((ordinality - 1) / m.batch_size)::integer, jsonb_agg(value order by ordinality)
                from jsonb_array_elements(m.items) with ordinality where m.batch_size is not null
                group by 1
            ) i (task_index, input)
            where m.kept_tasks = 0 or not exists (
                select from pgflowq.run_tasks
                where run_id = m.run_id and step_id = m.step_id
                    and task_index = i.task_index
                offset 0
            )
        )
    into refusals, tasks;

    endings := refusals || pgflowq.join_maps(maps);
end
$$;
