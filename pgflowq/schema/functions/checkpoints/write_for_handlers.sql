-- Stores the checkpoints and items of running handlers of one queue. `batch` is a JSON array of
-- pgflowq.handler_write, and `is_resent` says that some of it may have been stored before. It never waits.
--
-- It returns a row for each write that was not simply stored, with one of these outcomes:
--   lost    The task's lease is no longer the worker's.
--   busy    Another transaction has the task or its run locked. Send it again.
--   exists  The checkpoint has a value already, which is returned.
--   full    The run's stream has as many items as it may.
create or replace function pgflowq.write_for_handlers(queue text, batch json, is_resent boolean)
returns table (request integer, outcome text, value text)
language plpgsql security definer as $$
#variable_conflict use_column
declare
    writes pgflowq.handler_write[];
    message_ids bigint[];
    lease_tokens integer[];
    has_items boolean;
    leases text[];
begin
    select array_agg(w), array_agg(message_id), array_agg(lease_token), bool_or(name is null)
    into writes, message_ids, lease_tokens, has_items
    from json_populate_recordset(null::pgflowq.handler_write, batch) w;

    leases := pgflowq.hold_leases(queue, message_ids, lease_tokens);
    if 'held' <> any (leases) then
        return query select (w).request, lease, null
        from (select unnest(writes), unnest(leases)) as pair (w, lease) where lease <> 'held';
        writes := array(
            select w from (select unnest(writes), unnest(leases)) as pair (w, lease) where lease = 'held'
        );
    end if;

    return query
    with inserted as (
        insert into pgflowq.checkpoints (run_id, step_id, task_index, name, kind, status, value)
        select run_id, step_id, task_index, name, 'value', 'completed', value
        from unnest(writes) where name is not null
        on conflict do nothing
    )
    -- This does not see the rows that it inserts.
    select w.request, 'exists', coalesce(c.value::text, 'null')
    from unnest(writes) w, lateral (
        select value from pgflowq.checkpoints
        where run_id = w.run_id and step_id = w.step_id and task_index = w.task_index
            and name = w.name collate "C"
        offset 0
    ) c;

    if has_items then
        return query select i.request, i.outcome, null
        from pgflowq.emit_items(array(select w from unnest(writes) w where name is null), is_resent) i;
    end if;
end
$$;
