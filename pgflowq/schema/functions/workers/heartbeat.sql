-- Registers a worker or says that it lives, and renews its permits. `state` has the columns
-- of pgflowq.workers that the worker knows, with `stuck_seconds` in place of `stuck_since`. Its
-- `changed_limits` are for record_changed_limits. Returns whether it has been asked to drain.
create or replace function pgflowq.heartbeat(state jsonb, lease interval, permit_tokens bigint[])
returns boolean
language plpgsql security definer as $$
declare
    worker pgflowq.workers := jsonb_populate_record(null::pgflowq.workers, state);
begin
    update pgflowq.limit_permits set expires_at = clock_timestamp() + lease
    where ctid = any (array(
        select ctid from pgflowq.limit_permits where token = any (permit_tokens) for update skip locked
    ));

    worker.drain_requested := false;
    worker.started_at := now();
    worker.heartbeat_at := now();
    worker.stuck_since := now() - (state -> 'stuck_seconds')::float8 * interval '1s';
    worker.expires_at := case worker.status
        when 'stopped' then now() else now() + greatest(lease, '10s')
    end;
    insert into pgflowq.workers as w values (worker.*)
    on conflict (worker_id) do update
    set status = excluded.status, queues = excluded.queues, step_ids = excluded.step_ids,
        running_tasks = excluded.running_tasks, hears_notifications = excluded.hears_notifications,
        heartbeat_at = excluded.heartbeat_at, expires_at = excluded.expires_at,
        stuck_since = excluded.stuck_since, unable_to = excluded.unable_to
    returning w.drain_requested into worker.drain_requested;

    if worker.status <> 'running' then
        delete from pgflowq.changed_limits where worker_id = worker.worker_id;
    elsif state -> 'changed_limits' <> '{}' then
        perform pgflowq.record_changed_limits(worker.worker_id, state -> 'changed_limits');
    end if;
    return worker.drain_requested;
end
$$;
