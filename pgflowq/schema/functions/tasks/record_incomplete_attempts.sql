-- Decides the fate of the tasks whose report is anything but a completion: back into the queue,
-- exhausted, or cancelled because their run has stopped meanwhile.
--
-- A task that has stored a checkpoint, or begun a wait, has got further than before. So its earlier attempts and
-- lost leases stop counting against it. Its attempts keep their numbers, by which a stream's reader tells them apart.
-- A pass that has missed a stored checkpoint has only gone another way, as when names have the attempt in them.
create or replace function pgflowq.record_incomplete_attempts(reports pgflowq.report[])
returns pgflowq.settled_task[]
language plpgsql as $$
declare
    -- A lost lease is forgiven, and so are two more. It is rarely the task's fault.
    most_lost_leases constant integer := 4;
    incomplete pgflowq.settled_task[];
    batch record;
begin
    with reported as (
        select distinct on (r.token) r.*, t.spared, t.worker_id, t.started_at,
            t.attempts + (r.outcome in ('failed', 'fatal'))::integer as attempts,
            case when has_progressed then t.attempts else t.forgiven_attempts end as forgiven_attempts,
            case when has_progressed then 0 else t.lost_leases end + (r.outcome = 'lost')::integer as lost_leases
        from unnest(reports) r, lateral (
            select * from pgflowq.run_tasks
            where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index offset 0
        ) t, lateral (
            select case when t.attempts > t.forgiven_attempts or t.lost_leases > 0 then (
                select (r.outcome = 'waiting' or bool_or(started_at >= t.started_at)) and not exists (
                    select from pgflowq.unreached_checkpoints
                    where run_id = t.run_id and step_id = t.step_id and task_index = t.task_index
                        and unreached_at >= t.started_at
                )
                from pgflowq.checkpoints
                where run_id = t.run_id and step_id = t.step_id and task_index = t.task_index
            ) end
            offset 0
        ) pass (has_progressed)
        where t.token = r.token and t.status = 'started' and r.outcome <> 'completed'
    ),
    judged as materialized (
        select r.*,
            case
                when r.outcome = 'fatal' or r.lost_leases >= most_lost_leases
                    or r.outcome = 'failed' and (r.attempts - r.forgiven_attempts >= d.max_attempts or r.spared)
                    then 'failed'
                when r.spared then 'cancelled'
                else 'queued'
            end as status,
            -- Without a new time, the task regains its old place.
            case when r.outcome = 'waiting' then now() + interval '36500 days'
            when r.due_at is not null then greatest(r.due_at, now())
            when r.outcome in ('failed', 'snoozed') then
                now() + interval '1s' * coalesce(r.delay, least(
                    d.base_delay * (1 + random() / 5) * case d.backoff
                        when 'exponential' then 2 ^ least(r.attempts - r.forgiven_attempts - 1, 60) else 1
                    end,
                    d.max_delay
                ))
            end as queued_at
        from reported r, lateral (select * from pgflowq.steps where step_id = r.step_id offset 0) d
    ),
    remembered as (
        insert into pgflowq.failed_attempts
            (run_id, step_id, task_index, attempt, worker_id, started_at, error, traceback, misfits)
        select run_id, step_id, task_index, case when outcome <> 'lost' then attempts end,
            worker_id, started_at, error, traceback, misfits
        from judged where outcome in ('failed', 'fatal', 'lost')
    ),
    recorded as (
        update pgflowq.run_tasks t
        set status = j.status, attempts = j.attempts, forgiven_attempts = j.forgiven_attempts,
            lost_leases = j.lost_leases, token = null,
            error = case
                when j.lost_leases >= most_lost_leases then
                    format('%s (%s times)', j.error, j.lost_leases)
                else coalesce(j.error, t.error)
            end,
            traceback = case when j.error is null then t.traceback else j.traceback end,
            -- A declined call gets a lane that the workers which may decline it pass over. A task
            -- that lost its lease may have killed its worker, so it is not prefetched.
            lane = regexp_replace(case j.outcome
                when 'declined' then regexp_replace(t.lane, '(?<=[0-9])::(?!.*\t)', ':declined:')
                else t.lane
            end, '(:solo)?$', case when j.lost_leases > 0 then ':solo' else '' end),
            queued_at = case j.status when 'queued' then coalesce(j.queued_at, t.queued_at) else t.queued_at end,
            started_at = case when j.status <> 'queued' then t.started_at end,
            finished_at = case when j.status <> 'queued' then clock_timestamp() end
        from judged j
        where t.run_id = any (array[j.run_id]) and t.step_id = j.step_id
            and t.task_index = j.task_index
        returning (
            t.run_id, t.step_id, j.token, t.status, t.input is not null, t.spared,
            t.queue_name, t.message_id, t.lane, t.queued_at, null, t.error, t.traceback
        )::pgflowq.settled_task as task
    )
    select array_agg(task) into incomplete from recorded;

    for batch in
        select queue_name, array_agg(message_id) as message_ids,
            array_agg(due_at) as due_at, array_agg(lane) as lanes
        from unnest(incomplete) where status = 'queued' group by queue_name
    loop
        perform pgflowq.release_messages(
            batch.queue_name, batch.message_ids, null, batch.due_at, batch.lanes
        );
    end loop;
    return incomplete;
end
$$;
