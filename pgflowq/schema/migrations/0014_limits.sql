-- A lane's name gives its runs' environment, so the unfinished tasks that have one move to new lanes.
do $$
declare
    queue record;
begin
    for queue in
        select queue_name, 'pgmq.q_' || pgmq_name as table_name from pgflowq.queues
        where face = 'flows' and to_regclass('pgmq.q_' || pgmq_name) is not null
    loop
        execute format(
            $move$
            with task as materialized (
                select m.msg_id, r.run_id,
                    regexp_replace(m.headers ->> 'lane', '(:solo)?$', ':environment=' || r.environment || '\1') as lane
                from %1$s m, lateral (
                    -- Anyone can send to a PGMQ queue, so a message may name no run.
                    select run_id, environment from pgflowq.runs
                    where run_id = substring(m.message ->> 'run_id' from '^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$')::uuid
                    offset 0
                ) r
                where r.environment is not null and m.headers ->> 'lane' is not null
            ),
            moved_messages as (
                update %1$s m set headers = m.headers || jsonb_build_object('lane', task.lane)
                from task where m.msg_id = task.msg_id
                returning task.lane, task.run_id, m.msg_id, m.message
            ),
            moved_rows as (
                update pgflowq.run_tasks t set lane = m.lane
                from moved_messages m
                where t.run_id = any (array[m.run_id]) and t.step_id = (m.message ->> 'step_id')::integer
                    and t.task_index = coalesce((m.message ->> 'task_index')::integer, 0) and t.message_id = m.msg_id
            )
            -- A keyed lane needs a turn, and so does the keyed lane above it. Their old turns find nothing, and end.
            insert into pgflowq.turns (queue_name, line, lane, due_at)
            select distinct $1, substr(keyed.lane, strpos(keyed.lane, E'\t') + 1), keyed.lane, now()
            from task, unnest(array[task.lane, substr(task.lane, strpos(task.lane, E'\t') + 1)]) keyed (lane)
            where starts_with(keyed.lane, '~')
            $move$,
            queue.table_name
        ) using queue.queue_name;
    end loop;
end
$$;

-- These have other parameters or results.
drop function if exists pgflowq.task_lane, pgflowq.servable_lanes, pgflowq.can_serve_lane, pgflowq.claim_tasks,
    pgflowq.settle_and_claim, pgflowq.has_work, pgflowq.unserved_tasks, pgflowq.lease_expired, pgflowq.find_lost_tasks;
