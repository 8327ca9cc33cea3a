-- Has tasks begin afresh, because what they stored rests on something that a retry has taken back.
-- Their items stay in the stream, but with a `serial` of 0 no later pass takes them for its own.
create or replace function pgflowq.forget_checkpoints(tasks pgflowq.task_ref[])
returns void
language plpgsql as $$
begin
    delete from pgflowq.checkpoints c using unnest(tasks) t
    where c.run_id = any (array[t.run_id]) and c.step_id = t.step_id and c.task_index = t.task_index;
    update pgflowq.stream_items i set serial = 0 from unnest(tasks) t
    where i.run_id = any (array[t.run_id]) and i.step_id = t.step_id and i.task_index = t.task_index;
end
$$;
