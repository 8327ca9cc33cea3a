-- A task that has not ended is its message, and whatever waits is a row of `waits`. The other tables hold what has
-- ended, in the forms that they had, so only unfinished work is rewritten here. README.md explains it all.

set local search_path = pgflowq, pg_temp;

-- A start reads `flow_versions` before any other of these, and whoever changes a run takes `runs` first.
-- So all of them wait here, holding nothing that this needs.
lock table flow_versions, runs, run_steps, run_tasks, checkpoints, signals, checkpoint_signals in access exclusive mode;

alter table migrations alter oldest_client set default 12;
update workers set drain_requested = true where expires_at > now();
update celery_workers set drain_requested = true where expires_at > now();

-- Its steps whose calls it may decline. They used to be in `step_ids`, as negative numbers.
alter table workers add column declining_step_ids integer[];

-- The tables below may hold a long history, and their statistics may be outdated. Only their indexes are to be read.
set local jit = off;
set local enable_seqscan = off;
set local enable_hashjoin = off;
set local enable_mergejoin = off;

-- It was started with `expires`, or is a subflow of such a run. Null for any other.
alter table runs add column can_expire boolean;
update runs set can_expire = true
where run_id = any (array(select run_id from expiring_runs)) or root_run_id = any (array(select run_id from expiring_runs));

-- Schema 10 left a run in this list when it was retried. The engine would now take it for one that has stopped.
delete from stopped_runs_with_tasks s
where ((select status from runs where run_id = s.run_id) in ('failed', 'cancelled')) is not true;

-- 0012_one_path.before.sql has listed the runs that were going. Others have been started or retried since.
insert into runs_to_convert
select run_id from runs
where run_id >= rpad(lpad(to_hex((extract(epoch from now() - interval '10s') * 1000)::bigint), 12, '0'), 32, '0')::uuid
union all
select run_id from run_index where status = 'started'
union all
select run_id from run_index where status = 'failed' and finished_at >= now()
union all
select run_id from stopped_runs_with_tasks;
do $$
begin
    if to_regclass('former_runs_by_status') is not null then
        insert into runs_to_convert select run_id from runs where status = 'started';
        drop index former_runs_by_status;
    end if;
end
$$;


-- One table of signals.

delete from signals_by_name where run_id = any (array(table runs_to_convert));
insert into signals_by_name
select run_id, (select step_name from steps where step_id = s.step_id), payload, sent_at
from signals s where run_id = any (array(table runs_to_convert))
union all
select * from checkpoint_signals where run_id = any (array(table runs_to_convert))
on conflict do nothing;
drop table signals, checkpoint_signals;
alter table signals_by_name rename to signals;
alter index signals_by_name_pkey rename to signals_pkey;

-- Only runs with unfinished work are left to convert. 0006 has missed any that stopped while it waited for its lock.
insert into stopped_runs_with_tasks
select run_id, root_run_id from runs r
where run_id = any (array(table runs_to_convert)) and finished_at is not null
    and exists (select from run_tasks where run_id = r.run_id and finished_at is null offset 0)
on conflict do nothing;
delete from runs_to_convert c
where (select finished_at from runs where run_id = c.run_id) is not null
    and not exists (select from stopped_runs_with_tasks where run_id = c.run_id offset 0);


-- One table of waits.

create table waits (
    run_id uuid not null,
    step_id integer not null,
    task_index integer not null,
    -- That of the handler's call, or else of the step. A signal has the same.
    name text collate "C" not null,
    kind text not null check (kind in ('signal', 'runs', 'sleep', 'timeout')),
    -- No handler waits: it is a wait step, or a subflow's task.
    is_step boolean not null default false,
    -- As in `ended_checkpoints`, to which a handler's wait moves when it ends.
    inside text[],
    is_many boolean,
    event_id bigint not null default nextval('event_ids'),
    started_at timestamptz not null default clock_timestamp(),
    -- When a subflow's task was first queued, if that was at another time.
    queued_at timestamptz,
    due_at timestamptz,
    remaining_runs integer,
    child_run_ids uuid[],
    primary key (run_id, step_id, task_index, name)
) with (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off);
create index waits_by_signal on waits (run_id, name) where kind = 'signal';
create index waits_by_deadline on waits (due_at) where is_step and due_at is not null;

alter table unreached_checkpoints drop constraint unreached_checkpoints_run_id_step_id_task_index_name_fkey;
with open as (delete from checkpoints where run_id = any (array(table runs_to_convert)) and status = 'started' returning *)
insert into waits (
    run_id, step_id, task_index, name, kind, inside, is_many, event_id, started_at, due_at, remaining_runs, child_run_ids
)
select run_id, step_id, task_index, name, kind, inside, is_many, event_id, started_at, due_at, remaining_runs, child_run_ids
from open;

insert into waits (run_id, step_id, task_index, name, kind, is_step, started_at, queued_at, due_at, remaining_runs, child_run_ids)
select run_id, step_id, 0, step_name, 'signal', true, started_at, null, expires_at, null, null
from run_steps s, lateral (select step_name, kind from steps where step_id = s.step_id offset 0) d
where run_id = any (array(table runs_to_convert)) and status = 'started' and kind = 'wait'
union all
select run_id, step_id, task_index, step_name, 'runs', true, started_at, queued_at, null, 1, array[child_run_id]
from run_tasks t, lateral (select step_name from steps where step_id = t.step_id offset 0) d
where run_id = any (array(table runs_to_convert)) and finished_at is null and child_run_id is not null;


-- What was in a message's headers, and in its task's row, moves to columns of the message: see ensure_queue.

do $$
declare
    queue record;
begin
    for queue in
        select queue_name, pgmq_name, face, 'pgmq.q_' || pgmq_name as table_name from queues
        where to_regclass('pgmq.q_' || pgmq_name) is not null
    loop
        execute format(
            $columns$
            drop index pgmq.waiting_%2$s, pgmq.leased_%2$s;
            alter table %1$s
                add lane text collate "C" not null default '',
                add lost_leases integer not null default 0,
                add run_id uuid, add step_id integer, add task_index integer,
                add attempts integer not null default 0, add forgiven_attempts integer not null default 0,
                add started_event bigint, add due_at timestamptz, add worker_id uuid,
                add claimed_at timestamptz, add token bigint, add has_begun boolean,
                set (fillfactor = %3$s)
            $columns$,
            queue.table_name, queue.pgmq_name, case queue.face when 'flows' then 45 else 100 end
        );

        if queue.face = 'celery' then
            execute format(
                $celery$
                update %s
                set lane = coalesce(headers ->> 'lane', ''),
                    lost_leases = coalesce(substring(headers ->> 'lost' from '^[0-9]{1,8}$')::integer, 0),
                    claimed_at = case when headers -> 'leased' is not null then now() end,
                    has_begun = case when headers ->> 'leased' = 'begun' then true end,
                    headers = nullif(
                        headers - '{lane, lost, leased, first_lane}'::text[]
                            || jsonb_strip_nulls(jsonb_build_object('lane', headers -> 'first_lane')),
                        '{}'
                    )
                where jsonb_typeof(headers) = 'object'
                $celery$,
                queue.table_name
            );
        else
            execute format(
                $flows$
                with moved as (
                    update %1$s m
                    set run_id = t.run_id, step_id = t.step_id, message = own.input, headers = null,
                        task_index = case when r.task_message_id is null then t.task_index end,
                        -- A deploy may have moved the message to another lane than its task's row names.
                        lane = coalesce(old.headers ->> 'lane', t.lane) || case
                            when r.can_expire and coalesce(t.lane, '') not like '%%:solo' then ':expires' else ''
                        end,
                        attempts = coalesce(own.attempts, 0), forgiven_attempts = coalesce(own.forgiven_attempts, 0),
                        lost_leases = coalesce(own.lost_leases, 0),
                        started_event = case when own.input is null then s.started_event end,
                        -- This is now when the task's step started, unless that is a map.
                        enqueued_at = case when own.input is null then coalesce(s.started_at, r.started_at) else m.enqueued_at end,
                        -- A wait without an end used to be due in a century.
                        vt = case when m.vt > now() + interval '99 years' and w.run_id is not null then 'infinity' else m.vt end,
                        due_at = case
                            when m.vt > now() + interval '99 years' and w.run_id is not null then 'infinity'
                            when r.task_message_id is not null and r.not_before > r.started_at then r.not_before
                            else own.queued_at
                        end,
                        token = claim.token,
                        worker_id = coalesce(own.worker_id, (old.headers #>> '{leased,1}')::uuid),
                        claimed_at = case when old.headers ? 'leased' then
                            coalesce(own.started_at, to_timestamp((old.headers #>> '{leased,2}')::float8), now())
                        end
                    from %1$s old
                        cross join lateral (
                            select * from unfinished_tasks
                            -- Anyone can send to a PGMQ queue, so a message may name no task.
                            where run_id = substring(old.message ->> 'run_id' from '^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$')::uuid
                                and step_id = substring(old.message ->> 'step_id' from '^[0-9]{1,9}$')::integer
                                and task_index = coalesce(substring(old.message ->> 'task_index' from '^[0-9]{1,9}$')::integer, 0)
                                and queue_name = $1 and message_id = old.msg_id
                            offset 0
                        ) t
                        cross join lateral (select * from runs where run_id = t.run_id offset 0) r
                        left join run_steps s on s.run_id = t.run_id and s.step_id = t.step_id
                        left join run_tasks own on own.run_id = t.run_id and own.step_id = t.step_id and own.task_index = t.task_index
                        left join lateral (
                            select run_id from waits where run_id = t.run_id and step_id = t.step_id and task_index = t.task_index limit 1
                        ) w on true
                        cross join lateral (
                            select case when old.headers ? 'leased' then
                                coalesce(t.token, (old.headers #>> '{leased,0}')::bigint, nextval('claim_tokens'))
                            end
                            offset 0
                        ) claim (token)
                    where m.msg_id = old.msg_id
                    returning m.run_id, m.lane, r.can_expire
                ),
                noted as (insert into runs_to_convert select distinct run_id from moved)
                -- A keyed lane needs a turn, and so does the keyed lane above it. Their old turns find nothing, and end.
                insert into turns (queue_name, line, lane, due_at)
                select distinct $1, substr(keyed.lane, strpos(keyed.lane, E'\t') + 1), keyed.lane, now()
                from moved, unnest(array[moved.lane, substr(moved.lane, strpos(moved.lane, E'\t') + 1)]) keyed (lane)
                where can_expire and starts_with(keyed.lane, '~')
                $flows$,
                queue.table_name
            ) using queue.queue_name;
        end if;

        execute format(
            $indexes$
            create index waiting_%2$s on %1$s (lane, vt, msg_id) where claimed_at is null;
            create index leased_%2$s on %1$s (vt) where claimed_at is not null;
            create index tasks_%2$s on %1$s (run_id, step_id, task_index) where task_index is not null
            $indexes$,
            queue.table_name, queue.pgmq_name
        );
    end loop;
end
$$;

-- A task whose message was missing is sent again, by resend_missing_messages.
delete from run_tasks where run_id = any (array(table runs_to_convert)) and finished_at is null;
update run_steps s set status = 'created', started_at = null, started_event = null, message_id = null
where run_id = any (array(table runs_to_convert)) and status = 'started'
    and (select kind <> 'map' and queue_name is not null from steps where step_id = s.step_id);
drop table runs_to_convert;
set local enable_seqscan to default;
set local enable_hashjoin to default;
set local enable_mergejoin to default;


-- The public views, which show what has ended and what has not alike.

-- The views need this to exist. Its body comes with the other functions.
create function unfinished_tasks(run uuid, step integer, indexes int4multirange default '{[0,2147483647)}')
returns table (
    task_index integer, status text, attempts integer, lost_leases integer, token bigint, queue_name text,
    message_id bigint, lane text, worker_id uuid, child_run_id uuid, queued_at timestamptz, started_at timestamptz,
    input jsonb, error text, traceback text, sent_at timestamptz, started_event bigint
)
language plpgsql as 'begin end';

-- It is one join, so that it can be joined to `runs` without being read whole.
create or replace view step_states as
select r.run_id, d.step_id, d.flow_name, d.step_name,
    case when t.sent_at is not null then 'started' when is_whole_run then r.status else coalesce(s.status, 'created') end
        ::step_status as status,
    d.is_leaf, case when t.sent_at is null then coalesce(s.remaining_deps, cardinality(d.depends_on)) else 0 end as remaining_deps,
    s.total_tasks, s.remaining_tasks, s.output_bytes,
    case when is_whole_run then r.started_at else coalesce(t.sent_at, s.started_at) end as started_at,
    case when is_whole_run and r.status = 'completed' then r.finished_at else s.finished_at end as finished_at,
    -- A run that holds its own task stores two event ids, and its step's are the two between them.
    case when is_whole_run then r.started_event + 1 else coalesce(t.started_event, s.started_event) end as started_event,
    case when is_whole_run and r.status = 'completed' then r.ended_event - 1 else s.ended_event end as ended_event,
    case when is_whole_run then r.output -> d.step_name else s.output end as output,
    s.error, s.traceback, s.skip_reason, coalesce(s.cascades, false) as cascades,
    case when d.kind = 'wait' then (select due_at from waits where run_id = r.run_id and step_id = d.step_id) end as expires_at
from runs r
    cross join lateral (select r.task_message_id is not null) form (is_whole_run)
    join steps d on d.version_id = r.version_id
    left join run_steps s on s.run_id = r.run_id and s.step_id = d.step_id
    -- A step that is one call of a handler has started if it has a message.
    left join lateral (
        select sent_at, started_event from unfinished_tasks(r.run_id, d.step_id)
        where r.status <> 'completed' and coalesce(s.status, 'created') = 'created'
            and d.kind <> 'map' and d.queue_name is not null
            and (d.kind = 'failure' or d.depends_on = '{}' or exists (
                select from run_steps where run_id = r.run_id and step_id = d.depends_on[1] and finished_at is not null offset 0
            ))
        offset 0
    ) t on true
where d.kind <> 'failure' or s.run_id is not null;

create or replace view step_tasks as
select t.run_id, t.step_id, t.task_index, d.flow_name, d.step_name, t.status, t.attempts, t.lost_leases,
    null::bigint as token, false as spared, t.queue_name, t.message_id, null::text as lane, t.worker_id, t.child_run_id,
    t.queued_at, t.started_at, t.finished_at, t.input, t.output, t.error, t.traceback
from run_tasks t left join steps d on d.step_id = t.step_id
union all
select t.run_id, t.step_id, t.task_index, d.flow_name, d.step_name, 'completed'::task_status, 1, 0,
    null, false, d.queue_name, t.message_id, null, t.worker_id, null,
    t.queued_at, t.started_at, t.finished_at, t.input, t.output, null, null
from packed_items t join steps d on d.step_id = t.step_id
union all
select s.run_id, s.step_id, 0, d.flow_name, d.step_name, 'completed'::task_status, 1, 0,
    null, false, d.queue_name, s.message_id, null, s.worker_id, null,
    s.started_at, s.claimed_at, s.finished_at, null, s.output, null, null
from run_steps s join steps d on d.step_id = s.step_id
where s.message_id is not null
union all
select r.run_id, d.step_id, 0, d.flow_name, d.step_name, 'completed'::task_status, 1, 0,
    null, false, d.queue_name, r.task_message_id, null, r.task_worker_id, null,
    greatest(r.started_at, r.not_before), r.task_claimed_at, r.finished_at, null, r.output -> d.step_name, null, null
from runs r join steps d on d.step_id = r.task_step_id
where r.status = 'completed'
union all
select r.run_id, d.step_id, t.task_index, d.flow_name, d.step_name, t.status::task_status, t.attempts, t.lost_leases,
    t.token, r.finished_at is not null and d.kind <> 'failure', t.queue_name, t.message_id, t.lane, t.worker_id, t.child_run_id,
    t.queued_at, t.started_at, null, t.input, null, t.error, t.traceback
from runs r join steps d using (version_id) cross join lateral (
    select * from unfinished_tasks(r.run_id, d.step_id)
    where not exists (
        select from run_steps where run_id = r.run_id and step_id = d.step_id and status in ('completed', 'skipped') offset 0
    )
    offset 0
) t
where r.finished_at is null or r.status <> 'completed' and exists (select from stopped_runs_with_tasks where run_id = r.run_id);

-- The user's own objects would follow the table to its new name and miss the waits. So views are made again, and
-- anything else is refused.
do $$
declare
    others constant text := (
        select string_agg(distinct pg_describe_object(d.classid, d.objid, 0), ', ') from pg_depend d
        where d.refclassid = 'pg_class'::regclass and d.refobjid = 'checkpoints'::regclass and case d.classid
            when 'pg_rewrite'::regclass then (
                select v.relkind <> 'v' from pg_rewrite w join pg_class v on v.oid = w.ev_class where w.oid = d.objid
            )
            when 'pg_constraint'::regclass then (select contype = 'f' from pg_constraint where oid = d.objid)
            else d.classid = any ('{pg_trigger, pg_proc, pg_policy, pg_publication_rel}'::regclass[])
        end
    );
    definitions constant jsonb := (
        select jsonb_object_agg(v.oid::regclass, format(
            'create or replace view %s %s as %s',
            v.oid::regclass, 'with (' || array_to_string(v.reloptions, ', ') || ')', pg_get_viewdef(v.oid)
        ))
        from pg_depend d join pg_rewrite w on w.oid = d.objid join pg_class v on v.oid = w.ev_class
        where d.classid = 'pg_rewrite'::regclass and d.refobjid = 'checkpoints'::regclass
    );
    dependent record;
begin
    if others is not null then
        raise exception 'pgflowq.checkpoints becomes a view, and these of your objects need it to be a table: %.', others
            using errcode = 'PQ006', hint = 'Drop them, migrate, and create them again on the view or on pgflowq.runs.';
    end if;

    alter table checkpoints rename to ended_checkpoints;
    alter index checkpoints_pkey rename to ended_checkpoints_pkey;
    alter index checkpoints_that_wait rename to ended_waits_by_name;
    create view checkpoints as
    select * from ended_checkpoints
    union all
    select run_id, step_id, task_index, name, kind, 'started', event_id, started_at, null, due_at,
        remaining_runs, child_run_ids, null, null, inside, is_many
    from waits where not is_step;

    for dependent in select * from jsonb_each_text(definitions) loop
        begin
            execute dependent.value;
        exception when syntax_error_or_access_rule_violation or feature_not_supported then
            raise exception 'Your view % could not be moved to the view that replaces pgflowq.checkpoints: %.',
                dependent.key, sqlerrm
                using errcode = 'PQ006', hint = 'Drop it, migrate, and create it again.';
        end;
    end loop;
end
$$;

-- Whoever could read these still can. A view calls a function as the role that reads it, and not as its owner. So
-- the readers of the user's own views need unfinished_tasks too.
do $$
declare
    statement text;
begin
    for statement in
        with recursive caller (oid) as (
            select unnest('{step_states, step_tasks}'::regclass[])::oid
            union
            select w.ev_class from caller c, pg_depend d, pg_rewrite w
            where d.refobjid = c.oid and d.classid = 'pg_rewrite'::regclass and w.oid = d.objid
        )
        select distinct case c.oid
            when 'ended_checkpoints'::regclass then
                format('grant select %s on checkpoints to %s', '(' || quote_ident(acl.attname) || ')', role_name)
            else format('grant execute on function unfinished_tasks to %s', role_name)
        end
        from pg_class c,
            lateral (
                select null::name, coalesce(c.relacl, acldefault('r', c.relowner))
                union all
                select attname, attacl from pg_attribute where attrelid = c.oid and not attisdropped
            ) acl (attname, items),
            aclexplode(acl.items) a,
            lateral (select case a.grantee when 0 then 'public' else a.grantee::regrole::text end) r (role_name)
        where c.oid in (table caller union all select 'ended_checkpoints'::regclass::oid) and a.privilege_type = 'SELECT'
    loop
        execute statement;
    end loop;
end
$$;


-- The private functions and their types are in the schema pgflowq_engine from now on.

insert into private_schemas values ('pgflowq_engine');
drop view unfinished_tasks, embedded_tasks;
drop schema pgflowq_queues cascade;

-- They are named, since the user may have functions here too. The public ones stay, and so do current_version and
-- start_runs_returning_ids, with which a start_flow that waits for this migration goes on.
do $$
begin
    execute 'drop function ' || (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'pgflowq'::regnamespace and proname = any ('{
            abandon_waits, add_key_prefix, add_run_turns, add_turns, admit_tasks, advance_chain, advance_checkpoint,
            advance_run_counts, advance_run_index, advance_runs, apply_grant, apply_reports, apply_retention,
            attribute_of_lane, await_handlers, awaited_commit, begin_due_runs, begin_flows, begin_in_time, begin_runs,
            begin_telemetry_report, bucket_size, busy_runs, can_fire, can_serve_lane, cancel_batch, cancel_checkpoints,
            cancel_idle_steps, celery_bind, celery_channel, celery_clear_lanes, celery_declare_exchange,
            celery_declare_queue, celery_delete_begun, celery_delete_exchange, celery_etas, celery_exchange_kind,
            celery_finish_chord_part, celery_fire_chord, celery_forget_result, celery_has_durable_exchange,
            celery_heartbeat, celery_hold_queue, celery_is_bound, celery_is_new_send, celery_is_revoked,
            celery_is_superseded, celery_lanes, celery_mark_begun, celery_orphan_lanes, celery_place,
            celery_purge_queue, celery_queue_length, celery_read_results, celery_record, celery_recover,
            celery_restore_tables, celery_revoke, celery_routes, celery_send, celery_settle, celery_size_chord,
            celery_store_result, celery_sweep, celery_take_from, celery_task_queues, celery_undo_failures, charges_of,
            check_keys, check_leaf_sizes, check_payload, check_tick, checked_labels, child_of, claim_in, claim_in_turn,
            claim_messages, claim_tasks, compile_queue, complete_embedded_tasks, complete_runs, condition_holds,
            cost_in_field, count_items, count_minute, create_child_runs, create_pgmq_queue, create_subflows,
            create_tasks, create_version, create_workflow, current_claim, cut_release, daily_use, debounce_runs,
            declare_workflows, delete_messages, delete_runs, delete_workflow, deliver_signal, deployed_version,
            describe_celery_message, drain_workers, emit_items, emitted_items, end_child_runs, end_dashboard_session,
            end_steps, end_telemetry_report, end_turns, end_wait, ending_by_mode, ensure_queue, enter_runs, entry_for,
            expire_runs, expire_waits, field_text, fields_under, find_celery_message, find_due_workflows,
            find_lost_tasks, fire_workflow, fire_workflows, first_run_id_at, forget_checkpoints,
            forget_idle_stopped_runs, forget_limit_keys, forget_signals, forget_stopped_handlers, free_permits,
            has_skipped_work, has_work, heartbeat, held_up_keys, hold_leases, index_labels, index_runs, insert_children,
            insert_keyed_runs, insert_runs, is_held, is_resumed_by_retry, is_run_of_tick, join_child_runs, join_maps,
            keep_events, key_holders, key_of, key_scope_of, keyed_lane, keys_of_lane, lane_key, lane_of_embedded_task,
            lane_under, lane_with_keys, last_waits, lease_by_id, lease_expired, lease_messages, limit_figures,
            limit_state, limiting_step, limits_in_force, line_of, lines_of_queue, list_celery_messages, listeners_lock,
            lock_claims, lock_for_bulk_action, lock_limit_by_name, lock_limits, lock_runs, lock_workflows, locked_run,
            look_again_for_commits, mark_counts_stale, match_grants_to_roles, minute_of_run, misfits_of_step,
            move_pending_runs, move_to_dead_letters, move_to_key_scope, move_to_lanes, move_to_versions, new_claim,
            new_run_id, newest_served_version, next_due_in_lane, next_lanes, next_lease_expiry, notify_after_commit,
            notify_at_commit, notify_unless_covered, obstacle_to_retry, offer_turns, open_waits, ordered_lane,
            outdate_snapshots, outermost_runs, pack_items, pause_queue, pause_workflow, paused_limits, paused_queues,
            peek_messages, pending_run_counts, pgmq_name, place_ended_waits, priority_of_lane, projected_size,
            protect_subscribers, prune_due_runs, prune_leftovers, prune_runs, purge_flow_queue, purge_pending_runs,
            queue_counts, queue_table, read_checkpoints, read_due_workflows, read_lanes, read_task_messages,
            reconsider_limit, record_changed_limits, record_in_task_rows, record_incomplete_attempts,
            record_release_workers, recover_lost_tasks, register_flows, register_listener, rejoin_keys,
            release_dependents, release_keys, release_messages, release_of_run, renew_leases, reopen_checkpoints,
            reopen_skipped_steps, report_to_checkpoints, report_to_parents, resend_missing_messages, reset_runs,
            resume_child_runs, resume_runs, resume_workflow, retire_workflows, retry_batch, retry_or_raise, retry_runs,
            return_messages, review_pass, revoke_celery_task, room_in, run_details, runs_ahead, sample_lanes,
            schedule_deletions, send_messages, sent_signals, separate_tasks, servable_lanes, serving_among,
            settle_and_claim, settle_promptly, settle_tasks, share_key_scope, signal_handlers, signal_item,
            signals_of_failed_steps, small_text, small_text_of_outputs, split_maps, stalled_tasks, start_by_name,
            start_checkpoints, start_failure_steps, start_keyed_runs, start_slots, start_steps, start_unless_answered,
            start_waits, step_of_lane, step_source, steps_skipped_for_failing, steps_to_ask_again, stop_runs,
            store_steps, store_workflow, subscribed_publications, sweep_interval, take_idempotency_keys, take_permits,
            take_set_aside, task_body, task_lane, task_payload, tasks_without_messages, telemetry_is_due, time_in_words,
            try_lock_runs, try_to_enter_runs, try_to_retry, unindex_labels, unpack_items, unschedule_workflow,
            unserved_tasks, update_limits, wait_for_standby, waiting_lanes, waits_until, wake_held_lanes,
            wake_limited_queues, wake_tasks, why_handler_waits, why_limited, why_pending, why_waiting,
            with_checked_keys, with_descendants, with_key_details, with_key_fields, with_retry_details, withdraw_tasks,
            workflow_json, workflow_states, write_for_handlers
        }')
    );

    -- The start_flow of the schemas before 8 goes on with this. The next migration drops it.
    if (select array_agg(applied_at = now() order by version) from migrations where version in (1, 8)) = '{f, t}' then
        create function start_runs(runs jsonb, shared jsonb) returns uuid
        language plpgsql as 'begin return (pgflowq.start_runs_returning_ids(runs, shared))[1]; end';
    end if;
end
$$;
drop type leased_message, new_run, run_stop, step_ref, step_ending, ended_step, task_ref, new_task, task_message,
    claim_row, report, settled_task, claim, ended_claim, lane_head, candidate, charge, limit_state, held_lane,
    handler_write, refusal, key_scope;

-- The rows of these two are written once, except for those of steps that count their items or their dependencies.
alter table run_tasks
    drop column token, drop column lane, drop column spared, drop column forgiven_attempts,
    alter status drop default, reset (fillfactor);
alter table run_steps drop column expires_at, set (fillfactor = 95);
alter table message_audit drop column step_id, drop column task_index;
alter table limits drop column next_start_at;
do $$
begin
    alter table runs drop column remaining_steps;
exception when dependent_objects_still_exist then
    -- A view of the user's has it, as one that was made with `select *` does.
    null;
end
$$;

set local search_path = pg_catalog, pg_temp;
