-- The lane of the runs to which the fields `ordered_by` give this key. `prefix` is their scope and environment.
create or replace function pgflowq.ordered_lane(prefix text, ordered_by jsonb, key text)
returns text
language sql stable
return '~' || prefix || ordered_by::text || to_json(key)::text || E'\truns';
