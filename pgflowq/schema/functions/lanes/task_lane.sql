-- The lane in which a flow's task waits: `priority:step:size:commit`, and then `:environment=name`
-- if its run has one.
--
-- Lanes of one priority take turns. `size` is the order of magnitude of the task's map, so that a
-- small run never waits behind a huge one. A task that comes back may have its lane changed: `size`
-- becomes `declined`, or `:solo` is added. See record_incomplete_attempts. So may a task whose limits
-- a deploy has changed: see lane_under.
create or replace function pgflowq.task_lane(
    priority integer, step_id integer, map_width integer, pinned_commit text, environment text
)
returns text
language sql immutable
return priority::text || ':' || step_id::text || ':' || coalesce(length(map_width::text)::text, '')
    || ':' || coalesce(pinned_commit, '') || coalesce(':environment=' || environment, '');
