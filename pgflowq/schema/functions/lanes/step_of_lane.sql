-- The id of the step whose tasks wait in a lane, keyed or not. Null if the engine did not name it.
create or replace function pgflowq.step_of_lane(lane text)
returns integer
language sql immutable
return substring(split_part(lane, E'\t', -1) from '^-?\d{1,3}:(\d{1,9}):')::integer;
