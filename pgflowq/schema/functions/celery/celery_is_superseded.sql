-- Whether a task's delivery has been followed by another, whose report is the one that counts.
create or replace function pgflowq.celery_is_superseded(
    task_id text, queue text, message_id bigint, lease_token integer
)
returns boolean
language plpgsql as $$
declare
    store text := (pgflowq.celery_place(queue)).store;
    superseded boolean;
begin
    if store is not null then
        -- The broker may be another database, where the same id is another task's message.
        execute format(
            $check$
            select read_ct > $2 and message #>> '{headers,id}' = $3 from %s where msg_id = $1
            $check$,
            pgflowq.queue_table(store)
        ) into superseded using message_id, lease_token, task_id;
    end if;
    return coalesce(superseded, false);
end
$$;
