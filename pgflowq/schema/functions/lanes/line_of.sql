-- The line in which a keyed lane takes its turns. See keyed_lane.
create or replace function pgflowq.line_of(lane text)
returns text
language sql immutable
return substr(lane, strpos(lane, E'\t') + 1);
