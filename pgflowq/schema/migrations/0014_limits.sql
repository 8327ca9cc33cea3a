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
                    where run_id = substring(
                        m.message ->> 'run_id' from '^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$'
                    )::uuid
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

-- Limits follow the deployed code. README.md explains how, under "Limits and deploys".

-- The limits that the worker's code declares, as rows of `limits` by name.
alter table pgflowq.workers add column declared_limits jsonb;
-- A hash of the code that was deployed when the lanes that the limit holds back were last woken.
alter table pgflowq.limits add column deploy_hash bigint;

-- A step of another version, to which a worker's code gives other limits.
create table pgflowq.changed_limits (
    step_id integer not null,
    worker_id uuid not null references pgflowq.workers on delete cascade,
    -- The id of the same step in the worker's code, by environment. The empty name is for all others.
    own_step_ids jsonb not null,
    primary key (step_id, worker_id)
);
create index changed_limits_by_worker on pgflowq.changed_limits (worker_id);

-- The serving workers, numbered from the one with the newest code.
create view pgflowq.ranked_workers as
select worker_id, step_ids, environment, git_commit, pinned_only, declared_limits,
    row_number() over (
        order by pinned_only, (select max(id) from unnest(version_ids) id) desc nulls last, started_at desc
    ) as rank
from pgflowq.workers
where worker_id in (select worker_id from pgflowq.serving_workers);

-- These have other parameters or results.
drop function if exists pgflowq.task_lane, pgflowq.servable_lanes, pgflowq.can_serve_lane, pgflowq.claim_tasks,
    pgflowq.settle_and_claim, pgflowq.has_work, pgflowq.unserved_tasks, pgflowq.lease_expired, pgflowq.find_lost_tasks,
    pgflowq.claim_in_turn, pgflowq.charges_of, pgflowq.cost_in_field, pgflowq.update_limits, pgflowq.why_limited,
    pgflowq.limit_figures;
