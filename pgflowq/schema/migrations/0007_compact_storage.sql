-- A fact is stored once. A step has no row until it starts, and a task is embedded in the row of its
-- step, or of its run, for as long as nothing unusual happens to it.
-- What earlier versions stored is one of them, so no row is rewritten here.

-- Whoever changes a run takes `runs` first, so all of them wait here, holding nothing.
lock table pgflowq.runs, pgflowq.step_states, pgflowq.step_tasks, pgflowq.steps,
    pgflowq.flow_versions in access exclusive mode;

-- The user's own objects would follow the two tables to their new names, and miss new rows. Views
-- are rebuilt below. Anything else is refused.
create unlogged table pgflowq.dependent_views as
select distinct v.oid::regclass::text as name, pg_get_viewdef(v.oid) as definition, v.reloptions
from pg_depend d join pg_rewrite w on w.oid = d.objid join pg_class v on v.oid = w.ev_class
where d.classid = 'pg_rewrite'::regclass and v.relkind = 'v' and v.oid <> 'pgflowq.events'::regclass
    and d.refobjid in ('pgflowq.step_states'::regclass, 'pgflowq.step_tasks'::regclass);

do $$
declare
    others text;
begin
    select string_agg(distinct pg_describe_object(d.classid, d.objid, 0), ', ') into others
    from pg_depend d
    where d.refclassid = 'pg_class'::regclass
        and d.refobjid in ('pgflowq.step_states'::regclass, 'pgflowq.step_tasks'::regclass)
        and case d.classid
            when 'pg_rewrite'::regclass then (
                select v.relkind <> 'v' from pg_rewrite w join pg_class v on v.oid = w.ev_class
                where w.oid = d.objid
            )
            when 'pg_constraint'::regclass then
                (select contype = 'f' from pg_constraint where oid = d.objid)
            else d.classid = any ('{pg_trigger, pg_proc, pg_policy, pg_publication_rel}'::regclass[])
        end;
    if others is not null then
        raise exception 'pgflowq.step_states and pgflowq.step_tasks become views, and these of your objects need them to be tables: %.', others
            using errcode = 'PQ006',
                hint = 'Drop them, migrate, and create them again on the views or on pgflowq.runs.';
    end if;
end
$$;

alter table pgflowq.step_states rename to run_steps;
alter index pgflowq.step_states_pkey rename to run_steps_pkey;
alter index pgflowq.step_states_by_expiry rename to run_steps_by_expiry;
alter table pgflowq.step_tasks rename to run_tasks;
alter index pgflowq.step_tasks_pkey rename to run_tasks_pkey;

-- A row with a message_id has its task embedded. The other two are written when that completes.
-- While workers keep up, a row's last version fits on the page of its first, and adds no index
-- entry. To do that behind a backlog too, pages would have to stay half empty for good.
alter table pgflowq.run_steps
    add column message_id bigint, add column worker_id uuid, add column claimed_at timestamptz,
    set (fillfactor = 85);
alter table pgflowq.runs
    -- The prefix keeps a column of step_tasks unambiguous in a user's join with this table.
    add column task_step_id integer, add column task_message_id bigint,
    add column task_worker_id uuid, add column task_claimed_at timestamptz,
    -- How many of the steps that could be its last have yet to end. See complete_runs.
    add column remaining_branches integer,
    -- Only earlier versions wrote this.
    alter column remaining_steps drop not null,
    set (fillfactor = 85);
-- A run with an embedded task stores two event ids, and its step's are the two between them.
alter sequence pgflowq.event_ids increment by 3;

alter table pgflowq.steps add column is_leaf boolean generated always as
    (kind <> 'failure' and sole_dependents = '{}' and shared_dependents = '{}') stored;
alter table pgflowq.flow_versions add column first_steps integer[], add column branch_ends integer;
update pgflowq.flow_versions v set (first_steps, branch_ends) = (
    select array_agg(step_id order by position) filter (where depends_on = '{}'),
        count(*) filter (where sole_dependents = '{}')
    from pgflowq.steps where version_id = v.version_id and kind <> 'failure'
);

-- The items of a map that has completed, many to a row, which PostgreSQL compresses. The arrays are
-- parallel. See pack_items.
create table pgflowq.item_packs (
    run_id uuid not null,
    step_id integer not null,
    pack_number integer not null,
    task_indexes integer[] not null,
    message_ids bigint[] not null,
    worker_ids uuid[] not null,
    queued_at timestamptz[] not null,
    started_at timestamptz[] not null,
    finished_at timestamptz[] not null,
    inputs jsonb[] not null,
    outputs jsonb[] not null,
    primary key (run_id, step_id, pack_number)
);
create view pgflowq.packed_items as
select p.run_id, p.step_id, i.*
from pgflowq.item_packs p,
    unnest(task_indexes, message_ids, worker_ids, queued_at, started_at, finished_at, inputs, outputs)
        as i (task_index, message_id, worker_id, queued_at, started_at, finished_at, input, output);

-- An index on a run's status would make every run's last update write to all of its indexes. This
-- table takes its place, and has the runs that are still not completed after some seconds.
-- advance_run_index fills it, for the runs of earlier versions too.
drop index pgflowq.runs_by_status, pgflowq.runs_going_by_workflow;
create table pgflowq.run_index (
    run_id uuid primary key,
    status pgflowq.run_status not null,
    flow_name text not null,
    workflow_name text,
    finished_at timestamptz
);
create index run_index_by_status on pgflowq.run_index (status, run_id);
create index run_index_by_failure on pgflowq.run_index (finished_at) where status = 'failed';
create index run_index_by_workflow on pgflowq.run_index (workflow_name, status)
    where workflow_name is not null;

create table pgflowq.run_index_progress (
    only_row boolean primary key default true check (only_row),
    -- Every run below this id is in the index, unless it has completed.
    indexed_below uuid not null default '00000000-0000-0000-0000-000000000000',
    -- How far the index may go once all transactions older than `goal_xid` have ended.
    goal uuid,
    goal_xid xid8
);
insert into pgflowq.run_index_progress default values;

-- The conditions stand outside the union, so that the planner can read both parts in order.
create view pgflowq.incomplete_runs as
select run_id, status, flow_name, workflow_name, finished_at
from (
    select run_id, status, flow_name, workflow_name, finished_at, true as is_indexed
    from pgflowq.run_index
    union all
    select run_id, status, flow_name, workflow_name, finished_at, false from pgflowq.runs
) r
where case
    when is_indexed then run_id < (select indexed_below from pgflowq.run_index_progress)
    else run_id >= (select indexed_below from pgflowq.run_index_progress) and status <> 'completed'
        -- Without an upper end, the planner takes this range for a third of the table.
        and run_id <= (select uuid 'ffffffff-ffff-ffff-ffff-ffffffffffff')
end;

-- A flow's own retention, which is null for most. A run copies it from any step of its version,
-- unless it is a subflow. Once it has completed, it is listed with others that are due together.
alter table pgflowq.steps add column retention interval check (retention >= '0');
alter table pgflowq.runs add column retention interval;
create table pgflowq.pending_deletions (due_at timestamptz not null, run_ids uuid[] not null);
create index pending_deletions_by_time on pgflowq.pending_deletions (due_at);
alter table pgflowq.retention_pass
    add column deletions_reached timestamptz not null default '-infinity',
    add column first_batch_took interval not null default '0';
drop function if exists pgflowq.prune_runs;
alter table pgflowq.settings
    add column disk_budget_bytes bigint not null default 10737418240 check (disk_budget_bytes > 0);
comment on column pgflowq.settings.disk_budget_bytes is
    'The disk space that runs may come to take';

create type pgflowq.claim as (token bigint, worker_id uuid, claimed_at timestamptz);
create type pgflowq.ended_claim as (
    run_id uuid, step_id integer, output jsonb, worker_id uuid, claimed_at timestamptz
);
alter type pgflowq.leased_message add attribute claim_token bigint;
alter type pgflowq.task_message add attribute claim_token bigint;

drop function if exists pgflowq.start_lone_tasks, pgflowq.replace_message, pgflowq.lease_messages;
do $$
declare
    compiled regprocedure;
begin
    for compiled in
        select oid from pg_proc
        where pronamespace = 'pgflowq_queues'::regnamespace and proname ~ '^(lanes|lease|replace)_'
    loop
        execute 'drop function ' || compiled;
    end loop;
end
$$;

-- Claims take bookmarks. The calls of earlier versions fit the new parameters.
create type pgflowq.lane_head as (lane text, due_at timestamptz, message_id bigint);
drop function if exists pgflowq.claim_tasks, pgflowq.settle_and_claim, pgflowq.claim_lane,
    pgflowq.advance_chain, pgflowq.servable_lanes, pgflowq.celery_take_from, pgflowq.celery_recover,
    pgflowq.find_lost_tasks, pgflowq.next_lease_expiry, pgflowq.small_outputs;
drop index pgflowq.limit_slots_limit_name_idx;
create index limit_permits_by_expiry on pgflowq.limit_permits (limit_name, expires_at);

-- The views need these three to exist. Their bodies come with the other functions.
create function pgflowq.current_claim(queue text, message_id bigint) returns pgflowq.claim
language plpgsql as 'begin end';
create function pgflowq.insert_into_step_states() returns trigger language plpgsql as 'begin end';
create function pgflowq.insert_into_step_tasks() returns trigger language plpgsql as 'begin end';

-- The engine's own views of the tasks that have not finished.

create view pgflowq.embedded_tasks as
select run_id, task_step_id as step_id, task_message_id as message_id,
    greatest(started_at, not_before) as queued_at, true as is_whole_run
from pgflowq.runs where task_message_id is not null and finished_at is null
union all
select run_id, step_id, message_id, started_at, false
from pgflowq.run_steps where message_id is not null and finished_at is null;

create view pgflowq.unfinished_tasks as
select run_id, step_id, task_index, queue_name, message_id, lane, token, false as is_embedded
from pgflowq.run_tasks where finished_at is null
union all
select run_id, step_id, 0, (select queue_name from pgflowq.steps where step_id = t.step_id),
    message_id, null, null, true
from pgflowq.embedded_tasks t;

-- The public views, which show every form alike.

create view pgflowq.step_states as
select r.run_id, d.step_id, d.flow_name, d.step_name,
    coalesce(s.status, case when r.task_message_id is null then 'created' else r.status end)
        ::pgflowq.step_status as status,
    d.is_leaf, coalesce(s.remaining_deps, cardinality(d.depends_on)) as remaining_deps,
    s.total_tasks, s.remaining_tasks, s.output_bytes,
    case when r.task_message_id is null then s.started_at else r.started_at end as started_at,
    case when r.task_message_id is null then s.finished_at else r.finished_at end as finished_at,
    case when r.task_message_id is null then s.started_event else r.started_event + 1 end
        as started_event,
    case when r.task_message_id is null then s.ended_event else r.ended_event - 1 end as ended_event,
    case when r.task_message_id is null then s.output else r.output -> d.step_name end as output,
    s.error, s.traceback, s.skip_reason, coalesce(s.cascades, false) as cascades, s.expires_at
from pgflowq.runs r
    join pgflowq.steps d on d.version_id = r.version_id
    left join pgflowq.run_steps s on s.run_id = r.run_id and s.step_id = d.step_id
where d.kind <> 'failure' or s.run_id is not null;

create view pgflowq.step_tasks as
select t.run_id, t.step_id, t.task_index, d.flow_name, d.step_name, t.status, t.attempts,
    t.lost_leases, t.token, t.spared, t.queue_name, t.message_id, t.lane, t.worker_id, t.child_run_id,
    t.queued_at, t.started_at, t.finished_at, t.input, t.output, t.error, t.traceback
from pgflowq.run_tasks t left join pgflowq.steps d on d.step_id = t.step_id
union all
select t.run_id, t.step_id, t.task_index, d.flow_name, d.step_name, 'completed'::pgflowq.task_status,
    1, 0, null, false, d.queue_name, t.message_id, null, t.worker_id, null,
    t.queued_at, t.started_at, t.finished_at, t.input, t.output, null, null
from pgflowq.packed_items t join pgflowq.steps d on d.step_id = t.step_id
union all
select t.run_id, t.step_id, 0, d.flow_name, d.step_name,
    case
        when t.finished_at is not null then 'completed'
        when c.token is not null then 'started'
        else 'queued'
    end::pgflowq.task_status,
    (t.finished_at is not null)::integer, 0, c.token, false, d.queue_name, t.message_id, null,
    coalesce(t.worker_id, c.worker_id), null, t.queued_at, coalesce(t.claimed_at, c.claimed_at),
    t.finished_at, null, case when t.is_whole_run then t.output -> d.step_name else t.output end,
    null, null
from (
        select run_id, task_step_id as step_id, task_message_id as message_id,
            task_worker_id as worker_id, greatest(started_at, not_before) as queued_at,
            task_claimed_at as claimed_at, finished_at, output, true as is_whole_run
        from pgflowq.runs
        union all
        select run_id, step_id, message_id, worker_id, started_at, claimed_at, finished_at, output,
            false
        from pgflowq.run_steps
    ) t
    join pgflowq.steps d on d.step_id = t.step_id
    left join pgflowq.current_claim(
        d.queue_name, case when t.finished_at is null then t.message_id end
    ) c on true
where t.message_id is not null;

create trigger insert_through_view instead of insert on pgflowq.step_states
for each row execute function pgflowq.insert_into_step_states();
create trigger insert_through_view instead of insert on pgflowq.step_tasks
for each row execute function pgflowq.insert_into_step_tasks();

create or replace view pgflowq.events as
select run_id, event_id, step_name, status, happened_at, skip_reason, error
from pgflowq.past_events
union all
select run_id, started_event, null, 'started', coalesce(retried_at, started_at), null, null
from pgflowq.runs
union all
select run_id, ended_event, null, status, finished_at, null, error
from pgflowq.runs where ended_event is not null
union all
select run_id, started_event, step_name, 'started', started_at, null, null
from pgflowq.step_states where started_event is not null
union all
select run_id, ended_event, step_name, status, finished_at, skip_reason, error
from pgflowq.step_states where ended_event is not null;

do $$
declare
    dependent record;
    reader record;
begin
    for dependent in select * from pgflowq.dependent_views loop
        begin
            execute format(
                'create or replace view %s %s as %s', dependent.name,
                'with (' || array_to_string(dependent.reloptions, ', ') || ')', dependent.definition
            );
        exception when others then
            raise exception 'Your view % could not be moved to the views that replace pgflowq.step_states and pgflowq.step_tasks: %.',
                dependent.name, sqlerrm
                using errcode = 'PQ006', hint = 'Drop it, migrate, and create it again.';
        end;
    end loop;

    -- Whoever could read a table can read its view.
    for reader in
        select case c.relname when 'run_steps' then 'step_states' else 'step_tasks' end as view_name,
            case a.grantee when 0 then 'public' else a.grantee::regrole::text end as role_name
        from pg_class c, aclexplode(c.relacl) a
        where c.oid in ('pgflowq.run_steps'::regclass, 'pgflowq.run_tasks'::regclass)
            and a.privilege_type = 'SELECT'
    loop
        execute format(
            'grant select on pgflowq.%1$s to %2$s; '
            'grant execute on function pgflowq.current_claim to %2$s',
            reader.view_name, reader.role_name
        );
    end loop;
end
$$;
drop table pgflowq.dependent_views;
grant execute on function pgflowq.current_claim to pg_read_all_data;

alter table pgflowq.run_steps drop column flow_name, drop column step_name, drop column is_leaf;
alter table pgflowq.run_tasks drop column flow_name, drop column step_name;

-- The channels that a transaction is to notify when it commits. Its trigger deletes each row before
-- then, so the table is always empty to others, and needs no WAL.
create unlogged table pgflowq.pending_notifications (channel text not null)
with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);

create function pgflowq.send_pending_notification() returns trigger language plpgsql as 'begin end';
create constraint trigger send_at_commit after insert or delete on pgflowq.pending_notifications
deferrable initially deferred for each row execute function pgflowq.send_pending_notification();
-- It must also fire in a session whose session_replication_role is `replica`.
alter table pgflowq.pending_notifications enable always trigger send_at_commit;

-- This gets another parameter.
drop function if exists pgflowq.advance_runs, pgflowq.end_steps;
