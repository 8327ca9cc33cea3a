-- Those of the tasks that are unfinished and have no message. A queue that was dropped and made
-- again reuses its ids, so the message must also say that it is the task's.
create or replace function pgflowq.tasks_without_messages(tasks pgflowq.task_ref[])
returns pgflowq.task_ref[]
language plpgsql as $$
declare
    batch record;
    missing pgflowq.task_ref[] := '{}';
    missing_here pgflowq.task_ref[];
begin
    for batch in
        select t.queue_name, array_agg(r) as tasks, array_agg(t.message_id) as message_ids
        from unnest(tasks) r, lateral (
            select queue_name, message_id from pgflowq.unfinished_tasks
            where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                and queue_name is not null
            offset 0
        ) t
        group by t.queue_name
    loop
        perform pgflowq.ensure_queue(batch.queue_name, 'flows');
        execute format(
            $missing$
            select array_agg(task)
            from (select unnest($1) as task, unnest($2) as message_id) t
            where not exists (
                select from %s
                where msg_id = t.message_id and '{"task_index": 0}' || message = to_jsonb(t.task)
                offset 0
            )
            $missing$,
            pgflowq.queue_table(batch.queue_name)
        ) into missing_here using batch.tasks, batch.message_ids;
        missing := missing || missing_here;
    end loop;
    return missing;
end
$$;
