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
