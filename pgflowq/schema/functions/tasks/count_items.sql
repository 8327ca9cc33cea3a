-- Counts finished items off their maps, and returns the endings of the maps that this finishes.
create or replace function pgflowq.count_items(finished pgflowq.settled_task[])
returns pgflowq.step_ending[]
language plpgsql as $$
declare
    maps pgflowq.step_ref[];
begin
    with counted as (
        update pgflowq.run_steps s
        set remaining_tasks = s.remaining_tasks - f.items, output_bytes = s.output_bytes + f.bytes
        from (
            select run_id, step_id, count(*) as items, coalesce(sum(pg_column_size(output)), 0) as bytes
            from unnest(finished) f
            where is_item and (status = 'completed' or status = 'failed' and (
                select skips_failed_items from pgflowq.steps where step_id = f.step_id
            ))
            group by run_id, step_id
        ) f
        where s.run_id = any (array[f.run_id]) and s.step_id = f.step_id
        returning s.run_id, s.step_id
    )
    select array_agg((run_id, step_id)::pgflowq.step_ref) into maps from counted;
    return pgflowq.join_maps(maps);
end
$$;
