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

-- Their parameters have other names.
drop function if exists pgflowq.release_keys, pgflowq.begin_flows;
