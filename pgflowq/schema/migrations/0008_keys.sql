-- Labels and keys. functions/queues/turns.sql explains the mechanism.

-- Whoever changes a run takes `runs` first, so all of them wait here, holding nothing.
lock table pgflowq.runs, pgflowq.steps, pgflowq.queues, pgflowq.limits, pgflowq.limit_permits
    in access exclusive mode;

alter table pgflowq.runs
    add column labels jsonb,
    -- The value of each field that its flow's keys and costs name. Null if the flow has no keys.
    -- They are kept apart so that no task has to read a large input for them.
    add column key_fields jsonb;
alter type pgflowq.new_run
    add attribute labels jsonb, add attribute key_fields jsonb;

alter table pgflowq.steps
    -- The keys of the whole flow, in each of its steps. Null if it has none. See `RunKeys` in graph.py.
    add column run_keys jsonb,
    -- The keys that divide this step's lanes, outermost first. See keyed_lane.
    add column lane_keys jsonb,
    add column batch_size integer check (batch_size > 0);

-- Claims on other queues need not look for turns.
alter table pgflowq.queues add column has_turns boolean not null default false;

-- A lane that may have work to do stands in a line. Anyone may add a turn, so a lane can have several.
create table pgflowq.turns (
    -- Empty for the line `runs`, which belongs to no queue.
    queue_name text collate "C" not null,
    line text collate "C" not null,
    lane text collate "C" not null,
    due_at timestamptz not null,
    -- The limit and key that the lane waits for, as `name:key`. It may then be woken before its time.
    held_by text collate "C"
) with (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
    autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = off
);
alter table pgflowq.turns replica identity full;
create index turns_in_line on pgflowq.turns (queue_name, line, due_at);
create index turns_by_lane on pgflowq.turns (lane);
create index turns_held_back on pgflowq.turns (held_by, due_at) where held_by is not null;

-- The unfinished runs of flows that are ordered, unique or debounced.
create table pgflowq.keyed_runs (
    run_id uuid primary key,
    -- A start with the same key gets this run. A debounced run gives its key up when it begins.
    unique_key text collate "C",
    -- The runs of a lane go one at a time. Null for a run that is only unique.
    lane text collate "C",
    -- Its place in the lane while it is pending, and 0 once it has begun.
    place bigint not null,
    -- The earliest and the latest that a debounced run begins.
    due_at timestamptz,
    deadline timestamptz,
    -- Where its first task will wait, and so whose workers to wake.
    queue_name text,
    -- Set once it was among runs that PostgreSQL refused to begin together.
    begins_alone boolean not null default false
) with (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off
);
create unique index keyed_runs_by_key on pgflowq.keyed_runs (unique_key) where unique_key is not null;
create index keyed_runs_in_lane on pgflowq.keyed_runs (lane, place) where lane is not null;
-- Place 1 is for a run that goes back to the front.
create sequence pgflowq.places start 2;

-- The limits of a step. Those with `per` come first, in the order of the keys in its lanes' names.
-- steps.limit_name repeats the first, and is null for a step that has none.
create table pgflowq.step_limits (
    step_id integer not null references pgflowq.steps,
    position integer not null,
    limit_name text not null,
    is_per_key boolean not null,
    cost double precision,
    cost_field text,
    primary key (step_id, position),
    constraint one_cost check (num_nonnulls(cost, cost_field) = 1)
);
create index step_limits_by_limit on pgflowq.step_limits (limit_name);
insert into pgflowq.step_limits
select step_id, 1, limit_name, false, 1 from pgflowq.steps where limit_name is not null;
drop index pgflowq.steps_by_limit;

-- What a limit remembers of one key, which is empty for a limit without `per`. The row is of no
-- more use after `expires_at`. Whoever writes it holds the lock on the limit's own row.
create table pgflowq.limit_keys (
    limit_name text not null,
    key text collate "C" not null,
    -- When the rate has room for a cost of one.
    next_start_at timestamptz,
    paused_until timestamptz,
    -- A lane whose first task is waiting for room. No other lane takes any meanwhile.
    reserved_for text,
    reserved_until timestamptz,
    expires_at timestamptz not null,
    primary key (limit_name, key)
) with (fillfactor = 50);
insert into pgflowq.limit_keys (limit_name, key, next_start_at, expires_at)
select limit_name, '', next_start_at, next_start_at from pgflowq.limits where next_start_at > now();

-- Only earlier versions' test helpers still write limits.next_start_at.
alter table pgflowq.limits
    add column per text[],
    add column burst integer check (burst > 0),
    add column paused_until timestamptz;

alter table pgflowq.limit_permits
    add column key text collate "C" not null default '',
    add column cost double precision not null default 1,
    drop constraint limit_slots_pkey,
    add primary key (token, limit_name);
drop index pgflowq.limit_permits_by_expiry;
create index limit_permits_by_key on pgflowq.limit_permits (limit_name, key, expires_at);

-- A waiting message that a claim may take.
create type pgflowq.candidate as (lane text, message_id bigint, due_at timestamptz, body jsonb);

-- What one task would take from one limit. `place` is the task's among the candidates.
create type pgflowq.charge as (
    place integer, lane text, message_id bigint, limit_name text, is_per_key boolean, key text,
    cost double precision, refusal text, may_reserve boolean
);

-- A limit as it stands for one key.
create type pgflowq.limit_state as (
    free_permits double precision,
    first_permit_lapses_at timestamptz,
    next_start_at timestamptz,
    spacing_seconds double precision,
    slack_seconds double precision,
    burst integer,
    paused_until timestamptz,
    reserved_for text,
    reserved_until timestamptz
);

-- A lane that a limit holds back, and when to look at it again.
create type pgflowq.held_lane as (lane text, held_by text, due_at timestamptz);

-- These have other parameters or results now, or are gone.
drop function if exists pgflowq.limit_allowance, pgflowq.take_permits, pgflowq.claim_lane,
    pgflowq.read_lanes, pgflowq.insert_runs, pgflowq.reopen_runs;
