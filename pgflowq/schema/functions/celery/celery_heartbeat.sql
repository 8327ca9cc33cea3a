-- Registers a Celery worker or says that it lives. `state` has the columns of pgflowq.celery_workers that the
-- worker knows. Its `revokes` are those of the last answer, which need not be repeated any more.
create or replace function pgflowq.celery_heartbeat(
    state jsonb, lease interval, out must_drain boolean, out new_revokes jsonb
)
language plpgsql security definer as $$
declare
    worker pgflowq.celery_workers := jsonb_populate_record(null::pgflowq.celery_workers, state);
    heard constant jsonb := worker.revokes;
begin
    -- The worker takes no message while it waits for this, and the next heartbeat replaces a lost one.
    perform set_config('synchronous_commit', 'off', true);
    worker.drain_requested := false;
    worker.revokes := '{}';
    worker.started_at := now();
    worker.heartbeat_at := now();
    worker.expires_at := case worker.status when 'stopped' then now() else now() + lease end;
    insert into pgflowq.celery_workers as w values (worker.*)
    on conflict (worker_id) do update
    set status = excluded.status, queues = excluded.queues, concurrency = excluded.concurrency,
        running_tasks = excluded.running_tasks, hears_notifications = excluded.hears_notifications,
        -- A long list is stored apart from its row, and keeping the old value spares writing it again.
        tasks = case when w.tasks = excluded.tasks then w.tasks else excluded.tasks end,
        heartbeat_at = excluded.heartbeat_at, expires_at = excluded.expires_at,
        revokes = (
            select coalesce(jsonb_object_agg(key, value), '{}') from jsonb_each(w.revokes)
            where value is distinct from heard -> key
        )
    returning w.drain_requested, w.revokes into must_drain, new_revokes;
end
$$;
