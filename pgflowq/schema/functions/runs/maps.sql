-- Splitting a map into tasks, and joining their results.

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

-- Moves the items of completed maps from rows of their own into packs, where they take a fraction
-- of the room. An item that is large, or did not complete at its first attempt, keeps its row.
create or replace function pgflowq.pack_items(maps pgflowq.step_ref[])
returns void
language plpgsql as $$
declare
    -- Together these two keep a pack to about a megabyte, since it is always read whole.
    -- The dashboard relies on the first to find an item's pack.
    items_in_a_pack constant integer := 1000;
    most_bytes_in_an_item constant integer := 1000;
begin
    with moved as (
        delete from pgflowq.run_tasks t using unnest(maps) m
        where t.run_id = any (array[m.run_id]) and t.step_id = m.step_id
            and t.status = 'completed' and t.attempts = 1 and t.lost_leases = 0
            and t.child_run_id is null and not t.spared
            and pg_column_size(t.input) + pg_column_size(t.output) <= most_bytes_in_an_item
        returning t.*
    )
    insert into pgflowq.item_packs
    select run_id, step_id, task_index / items_in_a_pack, array_agg(task_index),
        array_agg(message_id), array_agg(worker_id), array_agg(queued_at), array_agg(started_at),
        array_agg(finished_at), array_agg(input), array_agg(output)
    from moved
    group by 1, 2, 3;
end
$$;

-- Undoes pack_items, for maps that are opened again.
create or replace function pgflowq.unpack_items(maps pgflowq.step_ref[])
returns void
language plpgsql as $$
begin
    with moved as (
        delete from pgflowq.item_packs p using unnest(maps) m
        where p.run_id = any (array[m.run_id]) and p.step_id = m.step_id
        returning p.*
    )
    insert into pgflowq.run_tasks (
        run_id, step_id, status, attempts, queue_name,
        task_index, message_id, worker_id, queued_at, started_at, finished_at, input, output
    )
    select run_id, step_id, 'completed', 1, (select queue_name from pgflowq.steps where step_id = p.step_id), item.*
    from moved p,
        unnest(p.task_indexes, p.message_ids, p.worker_ids, p.queued_at, p.started_at, p.finished_at, p.inputs, p.outputs) item;
end
$$;
