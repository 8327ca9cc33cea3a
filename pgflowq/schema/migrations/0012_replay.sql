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
    add column is_many boolean,
    -- When a pass ended without reaching it, unless a later one has reached it.
    add column unreached_at timestamptz;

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
