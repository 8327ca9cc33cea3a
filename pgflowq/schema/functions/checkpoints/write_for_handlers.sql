-- Stores the checkpoints and items of running handlers of one queue. `batch` is a JSON array of
-- pgflowq.handler_write, and `is_resent` says that some of it may have been stored before. It never waits.
--
-- A write's `kind` is `value`, `item`, `review` (see review_pass) or that of a wait which is to end now.
-- It returns a row for each checkpoint and for each write that was refused, with one of these outcomes:
--   completed, failed  The checkpoint's status, with its place, and its value unless that is the write's own.
--   lost               The task's lease is no longer the worker's.
--   busy               Another transaction has the task, its run or the wait locked. Send it again.
--   full               The run's stream has as many items as it may.
create or replace function pgflowq.write_for_handlers(queue text, batch json, is_resent boolean)
returns table (request integer, outcome text, value text, place bigint)
language plpgsql security definer as $$
#variable_conflict use_column
declare
    writes pgflowq.handler_write[];
    message_ids bigint[];
    lease_tokens integer[];
    has_items boolean;
    leases text[];
    other pgflowq.handler_write;
begin
    select array_agg(w), array_agg(message_id), array_agg(lease_token), bool_or(kind = 'item')
    into writes, message_ids, lease_tokens, has_items
    from json_populate_recordset(null::pgflowq.handler_write, batch) w;

    leases := pgflowq.hold_leases(queue, message_ids, lease_tokens);
    if 'held' <> any (leases) then
        return query select (w).request, lease, null, null::bigint
        from (select unnest(writes), unnest(leases)) as pair (w, lease) where lease <> 'held';
        writes := array(
            select w from (select unnest(writes), unnest(leases)) as pair (w, lease) where lease = 'held'
        );
    end if;

    return query
    with inserted as (
        insert into pgflowq.checkpoints (run_id, step_id, task_index, name, kind, inside, status, value)
        select run_id, step_id, task_index, name, kind, inside, 'completed', value
        from unnest(writes) where kind = 'value'
        on conflict do nothing
        returning run_id, step_id, task_index, name, event_id
    )
    -- A full join is never a nested loop. The subquery does not see the rows that this statement inserts.
    select w.request, 'completed', earlier.value, coalesce(i.event_id, earlier.event_id)
    from (select * from unnest(writes) where kind = 'value') w
        full join inserted i on (i.run_id, i.step_id, i.task_index, i.name)
            = (w.run_id, w.step_id, w.task_index, w.name collate "C")
        left join lateral (
            select coalesce(value::text, 'null') as value, event_id from pgflowq.checkpoints
            where i.event_id is null and run_id = w.run_id and step_id = w.step_id and task_index = w.task_index
                and name = w.name collate "C"
            offset 0
        ) earlier on true;

    foreach other in array writes loop
        if other.kind = 'review' then
            perform pgflowq.review_pass(other);
        elsif other.kind not in ('value', 'item') then
            return query
            select other.request, coalesce(c.status, 'busy'), c.value::text, c.ended_event
            from pgflowq.end_wait(other) c;
        end if;
    end loop;

    if has_items then
        return query select i.request, i.outcome, null, null::bigint
        from pgflowq.emit_items(array(select w from unnest(writes) w where kind = 'item'), is_resent) i;
    end if;
end
$$;
