-- The lane of a task whose step has `lane_keys`. Each level of those puts `~`, a JSON array of keys
-- and a tab in front of the lane so far:
--
--   ~["/hook"]  ~["acme"]  0:17::
--
-- Without its first level, a lane's name is that of the line in which it takes its turns. These
-- lanes sort after all others, and a claim finds them only through their turns.
create or replace function pgflowq.keyed_lane(lane text, lane_keys jsonb, run_fields jsonb, item jsonb)
returns text
language plpgsql immutable as $$
declare
    keys text[];
begin
    for level in 0..jsonb_array_length(lane_keys) - 1 loop
        keys := '{}';
        for position in 0..jsonb_array_length(lane_keys -> level) - 1 loop
            keys := keys || pgflowq.key_of(lane_keys -> level -> position, run_fields, item);
        end loop;
        lane := '~' || to_json(keys)::text || E'\t' || lane;
    end loop;
    return lane;
end
$$;
