-- A field's value as it counts in a key or a label. Text stays as it is, so 1, 1.0 and "1" are one
-- key. Anything else is its JSON, in which an object's members have a fixed order. Null stays null.
create or replace function pgflowq.field_text(value jsonb)
returns text
language sql immutable
return case jsonb_typeof(value) when 'number' then trim_scale(value::numeric)::text else value #>> '{}' end;
