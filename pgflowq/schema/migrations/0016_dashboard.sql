-- With the pack's number, a reader can find an item without opening every pack of its map.
create or replace view pgflowq.packed_items as
select p.run_id, p.step_id, i.*, p.pack_number
from pgflowq.item_packs p, unnest(
    p.task_indexes, p.message_ids, p.worker_ids, p.queued_at, p.started_at, p.finished_at, p.inputs, p.outputs
) as i (task_index, message_id, worker_id, queued_at, started_at, finished_at, input, output);
