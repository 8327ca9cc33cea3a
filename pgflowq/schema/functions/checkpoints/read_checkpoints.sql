-- What earlier passes of tasks have stored, for their handlers to replay. `tasks` is a JSON array of
-- pgflowq.handler_write. It never waits.
--
-- A last row of the kind `items` has a digest of each item that this attempt has emitted since its latest
-- checkpoint, which a handler whose worker was lost is about to emit again.
create or replace function pgflowq.read_checkpoints(tasks json)
returns table (request integer, name text, kind text, status text, value text)
language plpgsql security definer as $$
#variable_conflict use_column
declare
    task pgflowq.handler_write;
    latest bigint;
    has_overdue boolean;
begin
    for task in select * from json_populate_recordset(null::pgflowq.handler_write, tasks) loop
        select max(event_id), bool_or(status = 'started' and due_at <= clock_timestamp())
        into latest, has_overdue
        from pgflowq.checkpoints
        where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index;

        if has_overdue then
            -- The row's lock decides between a timeout and a signal, for this pass and every later one.
            update pgflowq.checkpoints
            set status = case kind when 'sleep' then 'completed' else 'failed' end, finished_at = due_at
            where ctid = any (array(
                select ctid from pgflowq.checkpoints
                where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
                    and status = 'started' and due_at <= clock_timestamp()
                for update skip locked
            ));
        end if;
        if latest is not null then
            return query
            select task.request, name::text collate "default", kind, status, value::text from pgflowq.checkpoints
            where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
            order by event_id;
        end if;
        -- A message that is leased for the first time begins a new attempt.
        if task.lease_token > 1 then
            return query
            select task.request, null, 'items', null, string_agg(
                left(encode(sha256(convert_to(value::text, 'UTF8')), 'hex'), 16), ' ' order by event_id
            )
            from pgflowq.stream_items
            where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
                and event_id > coalesce(latest, 0) and attempt = task.attempt
            having count(*) > 0;
        end if;
    end loop;
end
$$;
