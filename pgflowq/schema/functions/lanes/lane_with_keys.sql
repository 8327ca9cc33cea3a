-- keyed_lane, at no cost to a step that has no keys, since this is inlined in its callers.
create or replace function pgflowq.lane_with_keys(
    lane text, lane_keys jsonb, run_fields jsonb, item jsonb default null
)
returns text
language sql immutable
return case when lane_keys is null then lane else pgflowq.keyed_lane(lane, lane_keys, run_fields, item) end;
