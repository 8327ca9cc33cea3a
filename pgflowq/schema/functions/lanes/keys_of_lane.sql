-- The `lane_keys` after which a lane of a step is named. See lane_under.
create or replace function pgflowq.keys_of_lane(lane text, step pgflowq.steps)
returns jsonb
language plpgsql stable as $$
declare
    other_step constant integer := pgflowq.attribute_of_lane(lane, 'keys');
begin
    if other_step is null then
        return step.lane_keys;
    end if;
    return (select lane_keys from pgflowq.steps where step_id = other_step);
end
$$;
