-- Revokes a Celery task for an operator. The stored revoke covers a message that still waits. A worker
-- that holds the task learns of it from its heartbeat, which the notification brings forward. Celery's remote
-- control is of no use here, since only the app knows its exchange and serializer.
create or replace function pgflowq.revoke_celery_task(task_id text, prefix text, terminate boolean)
returns void
language plpgsql security definer as $$
begin
    perform pgflowq.celery_revoke(array[''], array[prefix || task_id]);
    update pgflowq.celery_workers
    set revokes = revokes || jsonb_build_object(task_id, terminate or revokes -> task_id is not distinct from 'true')
    where worker_id = any (array(
        select worker_id from pgflowq.celery_workers
        -- One that seems lost may only be cut off for a while.
        where key_prefix = prefix and status <> 'stopped' and expires_at > now() - interval '1 hour'
        order by worker_id
        for no key update
    ));
    perform pgflowq.notify_at_commit('pgflowq.celery_workers');
end
$$;
