-- Estimates how large the tables of runs will grow, if runs go on starting as they did in the last
-- day. What is kept for ever is counted for a year. `largest_flow` takes the most of that space.
--
-- It reads about `pages` pages of each table, however large that is. It adds up rows, since the
-- tables' present size includes space that is free, and is of runs that may have been different.
create or replace function pgflowq.projected_size(
    pages integer default 2000,
    out present_bytes bigint, out projected_bytes bigint, out largest_flow text
)
language plpgsql security definer as $$
declare
    kept_for constant interval := (select coalesce(retention, '365 days') from pgflowq.settings);
    since constant uuid := pgflowq.first_run_id_at(now() - interval '1 day');
    -- A new database has less than a day to go by. Less than an hour is too little.
    span constant interval := least('1 day', greatest('1 hour', now() - (
        select started_at from pgflowq.runs order by run_id limit 1
    )));
    tables constant regclass[] := '{
        pgflowq.runs, pgflowq.run_steps, pgflowq.run_tasks, pgflowq.item_packs,
        pgflowq.checkpoints, pgflowq.stream_items
    }';
    shares constant float8[] := array(
        select least(1, pages * 8192.0 / greatest(pg_relation_size(t), 1)) from unnest(tables) t
    );
begin
    present_bytes := (select sum(pg_total_relation_size(t)) from unnest(tables) t);

    -- Each constant is what a row takes besides its payloads, with its index entries and its share
    -- of free space and dead rows. They err high, since a warning that comes late is the worse one.
    with sample (run_id, bytes) as (
        select run_id, (
            400 + pg_column_size(input) + coalesce(pg_column_size(output), 0)
                + coalesce(pg_column_size(traceback), 0)
        ) / shares[1]
        from pgflowq.runs tablesample system (100 * shares[1]) where run_id >= since
        union all
        select run_id, (
            320 + coalesce(pg_column_size(output), 0) + coalesce(pg_column_size(traceback), 0)
        ) / shares[2]
        from pgflowq.run_steps tablesample system (100 * shares[2]) where run_id >= since
        union all
        select run_id, (
            420 + coalesce(pg_column_size(input), 0) + coalesce(pg_column_size(output), 0)
                + coalesce(pg_column_size(traceback), 0)
        ) / shares[3]
        from pgflowq.run_tasks tablesample system (100 * shares[3]) where run_id >= since
        union all
        select run_id, (
            100 + pg_column_size(task_indexes) + pg_column_size(message_ids)
                + pg_column_size(worker_ids) + 3 * pg_column_size(finished_at)
                + pg_column_size(inputs) + pg_column_size(outputs)
        ) / shares[4]
        from pgflowq.item_packs tablesample system (100 * shares[4]) where run_id >= since
        union all
        select run_id, (
            200 + 2 * pg_column_size(name) + coalesce(pg_column_size(value), 0)
                + coalesce(pg_column_size(child_run_ids), 0)
        ) / shares[5]
        from pgflowq.checkpoints tablesample system (100 * shares[5]) where run_id >= since
        union all
        select run_id, (220 + pg_column_size(value)) / shares[6]
        from pgflowq.stream_items tablesample system (100 * shares[6]) where run_id >= since
    ), flows as (
        -- What is kept for less than the span has reached its size already.
        select root.flow_name, sum(s.bytes * greatest(1, extract(epoch from case
            when root.status in ('started', 'completed') then coalesce(root.retention, kept_for)
            else greatest(root.retention, kept_for)
        end) / extract(epoch from span))) as bytes
        from (select run_id, sum(bytes) as bytes from sample group by run_id) s,
            lateral (select coalesce(root_run_id, run_id) from pgflowq.runs
                where run_id = s.run_id offset 0) r (root_id),
            lateral (select * from pgflowq.runs where run_id = r.root_id offset 0) root
        group by root.flow_name
    )
    select least(coalesce(sum(bytes), 0), 1e18), (array_agg(flow_name order by bytes desc))[1]
    into projected_bytes, largest_flow
    from flows;
end
$$;
