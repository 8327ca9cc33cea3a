-- Looks for a Celery task's message among the `reach` newest and oldest of each queue, since no index has
-- the tasks' ids. `is_complete` says whether the answer is certain.
create or replace function pgflowq.find_celery_message(
    task_id text, reach bigint, out task jsonb, out is_complete boolean
)
language plpgsql security definer as $$
declare
    queue text;
    direction text;
    message_id bigint;
    seen bigint;
begin
    is_complete := true;
    for queue in select pgflowq.celery_task_queues() loop
        foreach direction in array array['desc', 'asc'] loop
            execute format(
                $find$
                select max(msg_id) filter (
                    where coalesce(message #>> '{headers,id}', message #>> '{properties,correlation_id}') = $1
                ), count(*)
                from (select msg_id, message from %s order by msg_id %s limit $2) m
                $find$,
                pgflowq.queue_table(queue), direction
            ) into message_id, seen using task_id, reach;
            if message_id is not null then
                task := pgflowq.describe_celery_message(queue, message_id);
                is_complete := true;
                return;
            end if;
            exit when seen < reach;
        end loop;
        is_complete := is_complete and seen < reach;
    end loop;
end
$$;
