-- What earlier passes of tasks have stored, for their handlers to replay. `tasks` is a JSON array of
-- pgflowq.handler_write. It never waits.
--
-- Rows without a name are those of emitted_items.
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
        if exists (
            select from pgflowq.stream_items
            where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
        ) then
            return query
            select task.request, null, kind, null, digests from pgflowq.emitted_items(task, coalesce(latest, 0));
        end if;
    end loop;
end
$$;
