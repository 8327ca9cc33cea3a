-- Gives the unfinished tasks that are embedded in these steps, or in their runs, rows of their own.
-- Whatever is not a task's usual completion calls this first, and then deals only with such rows.
-- The caller holds the runs' locks.
create or replace function pgflowq.separate_tasks(steps pgflowq.step_ref[])
returns void
language plpgsql as $$
declare
    batch record;
    claims pgflowq.claim[];
begin
    for batch in
        select d.queue_name, array_agg(t::pgflowq.embedded_tasks) as tasks, array_agg(t.message_id) as message_ids
        from (select distinct * from unnest(steps)) s,
            lateral (
                select * from pgflowq.embedded_tasks
                where run_id = s.run_id and step_id = s.step_id limit 1
            ) t,
            lateral (select queue_name from pgflowq.steps where step_id = s.step_id offset 0) d
        group by d.queue_name
    loop
        -- The messages stay locked, so no worker can claim one while its claim is being moved.
        claims := pgflowq.lock_claims(batch.queue_name, batch.message_ids);
        insert into pgflowq.run_tasks (
            run_id, step_id, task_index, queue_name, message_id, lane, queued_at,
            status, token, worker_id, started_at
        )
        select t.run_id, t.step_id, 0, batch.queue_name, t.message_id,
            pgflowq.lane_of_embedded_task(t.run_id, t.step_id), t.queued_at,
            case when c.token is null then 'queued' else 'started' end,
            c.token, c.worker_id, c.claimed_at
        from unnest(batch.tasks) with ordinality t, lateral (select (claims[t.ordinality]).*) c;

        with separated as (
            update pgflowq.runs r set task_step_id = null, task_message_id = null
            from unnest(batch.tasks) t
            where r.run_id = any (array[t.run_id]) and t.is_whole_run
            returning t.run_id, t.step_id, r.started_at, r.started_event
        )
        insert into pgflowq.run_steps
            (run_id, step_id, status, remaining_deps, started_at, started_event)
        select run_id, step_id, 'started', 0, started_at, started_event + 1 from separated;

        update pgflowq.run_steps s set message_id = null
        from unnest(batch.tasks) t
        where s.run_id = any (array[t.run_id]) and s.step_id = t.step_id and not t.is_whole_run;
    end loop;
end
$$;
