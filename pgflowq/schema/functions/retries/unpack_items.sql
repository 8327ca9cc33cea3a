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
