-- A replay in the order of endings, and items that name their checkpoint. README.md explains both, under
-- "Checkpoints".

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
    and c.kind <> 'value' and c.finished_at < t.went_on_at;

alter table pgflowq.stream_items
    -- The checkpoint whose function emitted it, and whether it is the first item of that call.
    add column checkpoint text,
    add column is_first boolean not null default false;

-- `kind` is that of a checkpoint, or `item`.
alter type pgflowq.handler_write add attribute kind text, add attribute inside text[], add attribute is_first boolean;

drop function if exists pgflowq.read_checkpoints(json);
drop function if exists pgflowq.write_for_handlers(text, json, boolean);
