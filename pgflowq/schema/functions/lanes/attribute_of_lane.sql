-- The value that a lane's name gives as `:name=value`, or null if it gives none. See task_lane.
create or replace function pgflowq.attribute_of_lane(lane text, name text)
returns text
language sql immutable
return nullif(split_part(split_part(split_part(lane, E'\t', -1), ':' || name || '=', 2), ':', 1), '');
