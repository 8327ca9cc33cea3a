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

-- These have other parameters now, or are gone.
drop function if exists pgflowq.release_keys, pgflowq.begin_flows, pgflowq.entry_for, pgflowq.debounce_runs,
    pgflowq.start_keyed_runs, pgflowq.run_of_start, pgflowq.start_slots, pgflowq.register_flows;

-- It holds no data: see wait_for_standby.
create sequence pgflowq.standby_marker;
