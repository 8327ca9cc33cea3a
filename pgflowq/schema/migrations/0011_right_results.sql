-- What operators look for among Celery's tasks. These read the history, so they come before any lock that starts wait for.

-- The results of the tasks that have ended, in the order of their ends.
create index celery_results_by_end on pgflowq.celery_results (stored_at)
where stored_at is not null and (succeeded or details ->> 'state' in ('FAILURE', 'REVOKED'));

-- A dead letter by its task's id, or by the start of that. Anyone can write to a queue, so the id is cut short.
create index dead_letters_by_task_id on pgflowq.set_aside (
    (left(coalesce(body #>> '{headers,id}', body #>> '{properties,correlation_id}'), 200) collate "C")
);


-- Processes of earlier releases cannot use this schema. Each is refused when it starts, and the
-- workers that are still running are asked to stop.
alter table pgflowq.migrations alter oldest_client set default 11;
update pgflowq.workers set drain_requested = true where expires_at > now();
update pgflowq.celery_workers set drain_requested = true where expires_at > now();

-- These are gone, or have other parameters or results.
drop function if exists pgflowq.begin_flows, pgflowq.can_serve_lane, pgflowq.celery_adopt, pgflowq.celery_fire_chord,
    pgflowq.celery_take, pgflowq.celery_unregistered_workers, pgflowq.charges_of, pgflowq.claim_in_turn,
    pgflowq.claim_tasks, pgflowq.cost_in_field, pgflowq.create_runs, pgflowq.debounce_runs, pgflowq.declare_workflows,
    pgflowq.due_workflows, pgflowq.ensure_queue, pgflowq.entry_for, pgflowq.find_celery_message,
    pgflowq.find_lost_tasks, pgflowq.fire_workflow, pgflowq.has_work, pgflowq.heartbeat, pgflowq.lease_expired,
    pgflowq.limit_figures, pgflowq.queue_figures, pgflowq.read_checkpoints, pgflowq.register_flows,
    pgflowq.release_keys, pgflowq.reopen_runs, pgflowq.run_of_start, pgflowq.servable_lanes, pgflowq.settle_and_claim,
    pgflowq.settle_lost_tasks, pgflowq.start_keyed_runs, pgflowq.start_lone_tasks, pgflowq.start_runs,
    pgflowq.start_slots, pgflowq.task_lane, pgflowq.unserved_tasks, pgflowq.update_limits, pgflowq.why_limited,
    pgflowq.write_for_handlers;
drop function pgflowq.insert_into_step_states, pgflowq.insert_into_step_tasks cascade;


-- A replay in the order of endings, and items that name their checkpoint.

-- There is a further `kind`, `timeout`: one of asyncio's own, which encloses some of the handler's calls.
alter table pgflowq.checkpoints
    -- From the sequence event_ids: a wait's place in the order in which every pass is given its task's
    -- endings. It is null until a pass has seen the wait end. A value's place is its `event_id`.
    add column ended_event bigint,
    -- The checkpoints whose functions made this call, the outermost first.
    add column inside text[],
    -- Of the kind `runs`: whether the call is `run_many`.
    add column is_many boolean;

-- Stored checkpoints that a pass ended without reaching, unless a later one has. They are few, and a run's
-- page finds them here without reading all of a map's checkpoints.
create table pgflowq.unreached_checkpoints (
    run_id uuid not null,
    step_id integer not null,
    task_index integer not null,
    name text collate "C" not null,
    unreached_at timestamptz not null default clock_timestamp(),
    primary key (run_id, step_id, task_index, name),
    foreign key (run_id, step_id, task_index, name) references pgflowq.checkpoints
        on update cascade on delete cascade
);

update pgflowq.checkpoints c set ended_event = event_id
from (
    select run_id, step_id, task_index, max(started_at) as went_on_at
    from pgflowq.incomplete_runs r, lateral (
        select step_id, task_index, started_at from pgflowq.checkpoints where run_id = r.run_id offset 0
    ) stored
    group by run_id, step_id, task_index
) t
where c.run_id = any (array[t.run_id]) and c.step_id = t.step_id and c.task_index = t.task_index
    and c.kind <> 'value' and c.finished_at < t.went_on_at
    -- A database that comes from schema 5 has none, and no index of its incomplete runs either.
    and exists (select from pgflowq.checkpoints);

alter table pgflowq.stream_items
    -- The checkpoint whose function emitted it, and whether it is the first item of that call.
    add column checkpoint text,
    add column is_first boolean not null default false;

-- `kind` is that of a checkpoint, or `item`.
alter type pgflowq.handler_write add attribute kind text, add attribute inside text[], add attribute is_first boolean;


-- An ordered key is held until nothing of its run is at work any more.

-- The handlers of ordered runs that were withdrawn as they ran, until their workers report that they have stopped.
create table pgflowq.stopping_handlers (
    token bigint primary key,
    -- The outermost run, and its lane in `keyed_runs`.
    run_id uuid not null,
    lane text collate "C" not null,
    -- A worker that never reports has lost its lease by then, and has stopped the handler or died.
    expires_at timestamptz not null
);
create index stopping_handlers_by_lane on pgflowq.stopping_handlers (lane, expires_at);

alter table pgflowq.stopped_runs_with_tasks add column root_run_id uuid;
update pgflowq.stopped_runs_with_tasks s
set root_run_id = (select root_run_id from pgflowq.runs where run_id = s.run_id);
create index stopped_runs_by_root on pgflowq.stopped_runs_with_tasks (coalesce(root_run_id, run_id));

-- The error that last kept a pending run from beginning.
alter table pgflowq.keyed_runs add column error text;

-- Keys hold across renames and deploys, and within one environment.

-- The flows that share their keys, because one has the others' names as aliases. Any other flow's scope is its name.
create table pgflowq.key_scopes (
    flow_name text primary key,
    scope text not null,
    is_alias boolean not null
);
create index key_scopes_by_scope on pgflowq.key_scopes (scope);

-- Each `ordered_by` that a version of a flow has had.
create table pgflowq.flow_orderings (
    flow_name text,
    ordered_by jsonb,
    -- The values that a task's default arguments give to those fields.
    defaults jsonb not null,
    primary key (flow_name, ordered_by)
);
insert into pgflowq.flow_orderings
select distinct on (1, 2) flow_name, graph #> '{keys, ordered_by}', graph #> '{keys, defaults}'
from pgflowq.flow_versions where graph -> 'keys' ? 'ordered_by' order by 1, 2, version_id desc;

-- What a start needs of those two tables: the scope's name, its flows, and their orderings.
create type pgflowq.key_scope as (name text, flow_names text[], orderings pgflowq.flow_orderings[]);

-- The lanes that the run would have under its flow's other orderings. It waits for the earlier runs in them.
alter table pgflowq.keyed_runs add column other_lanes text[] collate "C";

-- The idempotency key of every start, with the run that answered it. The keys of the runs that exist already stay in
-- `runs` alone, where a start looks too.
create table pgflowq.idempotency_keys (
    key text collate "C",
    -- Empty for none, and for a schedule's tick, which has one run whoever fires it.
    environment text collate "C",
    scope text collate "C",
    run_id uuid not null,
    primary key (key, environment, scope)
);
create index idempotency_keys_by_run on pgflowq.idempotency_keys (run_id);

-- The keys of unfinished runs get the form that entry_for gives them.
with old as materialized (
    select k.run_id, k.place, r.flow_name, r.flow_name || coalesce('@' || r.environment, '') || ':' as prefix,
        d.run_keys -> 'ordered_by' as ordered_by,
        case when r.key_fields ?& array(select jsonb_array_elements_text(unique_by)) then
            case when d.run_keys ? 'debounce' then 'debounce' else 'unique' end
                || unique_by::text || substr(k.unique_key, strpos(k.unique_key, ':') + 1)
        end as unique_key
    from pgflowq.keyed_runs k,
        lateral (select * from pgflowq.runs where run_id = k.run_id offset 0) r,
        lateral (select run_keys from pgflowq.steps where version_id = r.version_id limit 1) d,
        coalesce(d.run_keys -> 'unique_by', d.run_keys -> 'debounce_by') unique_by
)
update pgflowq.keyed_runs k
-- A debounced key may have a run for each version. Later starts get the latest of them.
set unique_key = case when is_latest then prefix || o.unique_key end,
    lane = coalesce('~' || prefix || ordered_by::text || substr(k.lane, length(flow_name) + 3), k.lane)
from (
    select *, row_number() over (partition by prefix, unique_key order by place desc) = 1 as is_latest from old
) o
where k.run_id = o.run_id;

delete from pgflowq.turns where queue_name = '' and line = 'runs';
insert into pgflowq.turns (queue_name, line, lane, due_at)
select distinct '', 'runs', lane, now() from pgflowq.keyed_runs where lane is not null;


-- It holds no data: see wait_for_standby.
create sequence pgflowq.standby_marker;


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

-- Limits follow the deployed code. functions/limits/deploys.sql explains how.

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


-- Attempts that count from the last checkpoint, and the cause of a failure in a column.

-- How many of its `attempts` came before its latest checkpoint, and so do not count against `max_attempts`.
alter table pgflowq.run_tasks add column forgiven_attempts integer not null default 0;

-- What did not fit the handler's annotations: `input`, `item`, or `outputs.NAME` for a dependency's output.
alter table pgflowq.failed_attempts add column misfits text[];

-- `due_at` takes the place of `delay` if the handler has named a time.
alter type pgflowq.report add attribute misfits text[], add attribute due_at timestamptz;

-- The name that each step has in this version, by each of its aliases. They are no part of its digest.
alter table pgflowq.flow_versions add column step_aliases jsonb not null default '{}';


-- With the pack's number, a reader can find an item without opening every pack of its map.
create or replace view pgflowq.packed_items as
select p.run_id, p.step_id, i.*, p.pack_number
from pgflowq.item_packs p, unnest(
    p.task_indexes, p.message_ids, p.worker_ids, p.queued_at, p.started_at, p.finished_at, p.inputs, p.outputs
) as i (task_index, message_id, worker_id, queued_at, started_at, finished_at, input, output);


-- A dump has a regrole as a name, and the whole restore would fail on a server without that role.
alter table pgflowq.grants
    alter grantee type oid,
    add role_name name,
    -- A restore makes a new table. If this is not its id, `grantee` is another server's.
    add table_id oid not null default 'pgflowq.grants'::regclass::oid;
update pgflowq.grants set role_name = pg_get_userbyid(grantee);
alter table pgflowq.grants alter role_name set not null, alter table_id drop default;

-- The schemas in which no function is open to PUBLIC. PGMQ's is one if pgflowq has installed it.
create table pgflowq.private_schemas (schema_name name primary key);
insert into pgflowq.private_schemas values ('pgflowq'), ('pgflowq_queues');
insert into pgflowq.private_schemas
select 'pgmq' where not exists (
    select from pg_proc
    where pronamespace = 'pgmq'::regnamespace and has_function_privilege('public', oid, 'execute')
);

-- A restore without privileges leaves every function open to PUBLIC. The last thing that any restore
-- does is to refresh materialized views, so this one has the restore itself close them again.
create function pgflowq.apply_access() returns timestamptz language plpgsql as 'begin end';
create materialized view pgflowq.access_applied as select pgflowq.apply_access() as applied_at
with no data;
