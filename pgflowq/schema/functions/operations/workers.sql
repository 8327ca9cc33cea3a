-- What a worker says of itself, and asks before it exits.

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

-- Whether any task that a worker could run is due or running, or a pending run is due to begin.
-- A task that only a limit holds back counts as due.
create or replace function pgflowq.has_work(
    queues text[], steps jsonb, own_commit text, pinned_only boolean, own_environment text
)
returns boolean
language plpgsql security definer as $$
declare
    queue text;
    is_running boolean;
begin
    foreach queue in array queues loop
        execute format(
            $running$
            select exists (
                select from %s where headers -> 'leased' is not null and $1 ? (message ->> 'step_id')
                    and (pgflowq.attribute_of_lane(headers ->> 'lane', 'environment') <> $2) is not true
            )
            $running$,
            pgflowq.queue_table(queue)
        ) into is_running using steps, own_environment;
        if is_running or exists (
            select from pgflowq.servable_lanes(
                array(
                    select (lane, due_at, null)::pgflowq.lane_head from pgflowq.waiting_lanes(queue)
                    union
                    select (split_part(lane, E'\t', -1), now(), null)::pgflowq.lane_head from pgflowq.turns
                    where held_by is not null and queue_name = queue
                        and not (select paused from pgflowq.queues where queue_name = queue)
                ),
                steps, own_commit, pinned_only, own_environment
            )
            where due_at <= clock_timestamp()
        ) then
            return true;
        end if;
    end loop;
    return exists (
        select from pgflowq.turns where queue_name = '' and line = 'runs' and due_at <= clock_timestamp()
    );
end
$$;
