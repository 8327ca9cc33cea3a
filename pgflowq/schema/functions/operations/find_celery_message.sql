-- Looks for a Celery task's message among the `reach` newest and oldest of each queue, since no index has
-- the tasks' ids. `is_complete` says whether the answer is certain. If there is no such task, `longer_ids`
-- has some of the ids that begin with `task_id`.
create or replace function pgflowq.find_celery_message(
    task_id text, reach bigint, out task jsonb, out is_complete boolean, out longer_ids text[]
)
language plpgsql security definer as $$
declare
    queue text;
    direction text;
    message_id bigint;
    seen bigint;
    ids text[];
begin
    is_complete := true;
    longer_ids := '{}';
    for queue in select pgflowq.celery_task_queues() loop
        foreach direction in array array['desc', 'asc'] loop
            execute format(
                $find$
                with seen as materialized (
                    select msg_id, coalesce(message #>> '{headers,id}', message #>> '{properties,correlation_id}') as id
                    from %s order by msg_id %s limit $2
                )
                select max(msg_id) filter (where id = $1), count(*),
                    array(select left(id, 1024) from seen where starts_with(id, $1) limit 20)
                from seen
                $find$,
                pgflowq.queue_table(queue), direction
            ) into message_id, seen, ids using task_id, reach;
            if message_id is not null then
                task := pgflowq.describe_celery_message(queue, message_id);
                is_complete := true;
                return;
            end if;
            longer_ids := longer_ids || ids;
            exit when seen < reach;
        end loop;
        is_complete := is_complete and seen < reach;
    end loop;
end
$$;
