-- Checkpoints, child runs and streams. functions/checkpoints/passes.sql explains them.

-- A child run has its parent's task in the other `parent_` columns, as a subflow has.
alter table pgflowq.runs add column parent_checkpoint text;
alter type pgflowq.new_run add attribute parent_checkpoint text;

-- What a handler's calls have stored. It outlasts the task's row, which a retry deletes.
create table pgflowq.checkpoints (
    run_id uuid not null,
    step_id integer not null,
    task_index integer not null,
    name text collate "C" not null,
    -- `value` is complete when it is stored. The task waits for the other kinds.
    kind text not null,
    -- `started`, `completed` or `failed`. One that is `cancelled` starts again if a retry reaches it.
    status text not null,
    -- From the sequence event_ids, so it also says which items of the stream came before it.
    event_id bigint not null default nextval('pgflowq.event_ids'),
    started_at timestamptz not null default clock_timestamp(),
    finished_at timestamptz,
    -- When a sleep ends, or a wait for a signal times out.
    due_at timestamptz,
    remaining_runs integer,
    child_run_ids uuid[],
    -- Text, since jsonb would reorder keys, and a replay must see what the first pass saw.
    value json,
    primary key (run_id, step_id, task_index, name)
);
create index checkpoints_that_wait on pgflowq.checkpoints (run_id, name) where kind <> 'value';

-- The signals for which a flow has no step, and which its handlers may wait for.
create table pgflowq.checkpoint_signals (
    run_id uuid not null,
    name text collate "C" not null,
    payload jsonb not null,
    sent_at timestamptz not null default clock_timestamp(),
    primary key (run_id, name)
);

create table pgflowq.stream_items (
    run_id uuid not null,
    -- Counted from 1 under the run's lock, so that they commit in order.
    item_id integer not null,
    step_id integer not null,
    task_index integer not null,
    attempt integer not null,
    event_id bigint not null default nextval('pgflowq.event_ids'),
    -- The claim that emitted it, and its number among that claim's items. See emitted_items for
    -- a negative number, and forget_checkpoints for 0.
    token bigint not null,
    serial integer not null,
    emitted_at timestamptz not null default clock_timestamp(),
    value json not null,
    primary key (run_id, item_id)
);
create index stream_items_by_task on pgflowq.stream_items (run_id, step_id, task_index, event_id);
create index stream_items_of_branches on pgflowq.stream_items (run_id, step_id, task_index) where serial < 0;

-- A checkpoint's value to store, or without a `name`, an item to emit.
create type pgflowq.handler_write as (
    request integer, run_id uuid, step_id integer, task_index integer, message_id bigint,
    lease_token integer, token bigint, attempt integer, name text, serial integer, value json
);
