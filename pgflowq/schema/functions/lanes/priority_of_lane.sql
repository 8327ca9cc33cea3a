-- The priority of a lane that task_lane has named, and null for any other.
create or replace function pgflowq.priority_of_lane(lane text)
returns integer
language sql immutable
return case when lane ~ '^-?[0-9]{1,3}:.*:.*:' then split_part(lane, ':', 1)::integer end;
