-- Digests of the items from outside checkpoints that a task's next pass may be about to emit again. Of the
-- kind `items` are those of this attempt since the checkpoint `latest`. Of the kind `branch_items` are all
-- that the handler's concurrent branches have emitted, which have a negative `serial`.
create or replace function pgflowq.emitted_items(task pgflowq.handler_write, latest bigint)
returns table (kind text, digests text)
language plpgsql stable as $$
begin
    -- A reader takes a change of attempt for a fresh start, and a retry counts attempts from 1 again.
    select coalesce(max(event_id), latest) into latest from pgflowq.stream_items
    where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
        and event_id > latest and serial > 0 and attempt <> task.attempt;

    return query
    select i.kind,
        string_agg(left(encode(sha256(convert_to(value::text, 'UTF8')), 'hex'), 16), ' ' order by event_id)
    from (
        select 'items', event_id, value from pgflowq.stream_items
        where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
            and event_id > latest and serial > 0 and checkpoint is null
        union all
        select 'branch_items', event_id, value from pgflowq.stream_items
        where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
            and serial < 0
    ) i (kind, event_id, value)
    group by i.kind;
end
$$;
