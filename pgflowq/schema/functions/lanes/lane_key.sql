-- One of the keys of a lane's innermost level, counted from 1. It is empty if the lane has none.
create or replace function pgflowq.lane_key(lane text, key_number integer)
returns text
language sql immutable
return case when starts_with(lane, '~')
    then substr(split_part(lane, E'\t', 1), 2)::json ->> (key_number - 1) else ''
end;
