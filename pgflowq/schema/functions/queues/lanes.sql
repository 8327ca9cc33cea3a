-- The names of lanes, which hold all that a claim would otherwise filter or sort by.

-- The lane in which a flow's task waits: `priority:step:size:commit`, and then `:environment=name`
-- if its run has one.
--
-- Lanes of one priority take turns. `size` is the order of magnitude of the task's map, so that a
-- small run never waits behind a huge one. A task that comes back may have its lane changed: `size`
-- becomes `declined`, or `:solo` is added. See record_incomplete_attempts. So may a task whose limits
-- a deploy has changed: see lane_under.
create or replace function pgflowq.task_lane(
    priority integer, step_id integer, map_width integer, pinned_commit text, environment text
)
returns text
language sql immutable
return priority::text || ':' || step_id::text || ':' || coalesce(length(map_width::text)::text, '')
    || ':' || coalesce(pinned_commit, '') || coalesce(':environment=' || environment, '');

-- The value that a lane's name gives as `:name=value`, or null if it gives none. See task_lane.
create or replace function pgflowq.attribute_of_lane(lane text, name text)
returns text
language sql immutable
return nullif(split_part(split_part(split_part(lane, E'\t', -1), ':' || name || '=', 2), ':', 1), '');

-- Whether a worker takes from a lane that task_lane has named.
--
-- The keys of `steps` are the ids of the steps that it can run. If it may decline a step's calls,
-- as a worker of another release does, the step's negative id is a key too, and it passes over the
-- calls that have been declined before.
--
-- Only a worker and a run that both have an environment need to have the same one.
create or replace function pgflowq.can_serve_lane(
    lane text, steps jsonb, own_commit text, pinned_only boolean, own_environment text
)
returns boolean
language sql immutable
return steps ? split_part(lane, ':', 2)
    and case split_part(lane, ':', 4)
        when '' then not pinned_only
        else split_part(lane, ':', 4) = own_commit
    end
    and (pgflowq.attribute_of_lane(lane, 'environment') <> own_environment) is not true
    and not (split_part(lane, ':', 3) = 'declined' and steps ? ('-' || split_part(lane, ':', 2)));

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

-- keyed_lane, at no cost to a step that has no keys, since this is inlined in its callers.
create or replace function pgflowq.lane_with_keys(
    lane text, lane_keys jsonb, run_fields jsonb, item jsonb default null
)
returns text
language sql immutable
return case when lane_keys is null then lane else pgflowq.keyed_lane(lane, lane_keys, run_fields, item) end;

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

-- One of the keys of a lane's innermost level, counted from 1. It is empty if the lane has none.
create or replace function pgflowq.lane_key(lane text, key_number integer)
returns text
language sql immutable
return case when starts_with(lane, '~')
    then substr(split_part(lane, E'\t', 1), 2)::json ->> (key_number - 1) else ''
end;

-- The lane in which a waiting task of `step` belongs under the limits of the step `limiting`. If that is
-- another step, the lane's name says whose keys it has, as `:keys=id`.
create or replace function pgflowq.lane_under(limiting pgflowq.steps, step pgflowq.steps, lane text, body jsonb)
returns text
language plpgsql stable as $$
declare
    task constant pgflowq.task_message := (
        pgflowq.read_task_messages(array[(0, 0, 0, body, null)::pgflowq.leased_message])
    )[1];
    item jsonb;
begin
    if step.kind = 'map' and step.batch_size is null then
        select input into item from pgflowq.run_tasks
        where run_id = task.run_id and step_id = step.step_id and task_index = task.task_index;
    end if;
    return pgflowq.lane_with_keys(
        regexp_replace(
            split_part(lane, E'\t', -1), '(:keys=\d+)?(:solo)?$',
            coalesce(':keys=' || nullif(limiting.step_id, step.step_id), '') || '\2'
        ),
        limiting.lane_keys, pgflowq.fields_under(limiting, task.run_id), item
    );
end
$$;

-- The line in which a keyed lane takes its turns. See keyed_lane.
create or replace function pgflowq.line_of(lane text)
returns text
language sql immutable
return substr(lane, strpos(lane, E'\t') + 1);

-- Moves the first due tasks of a lane, or of the line that has that name, to the lanes in which they belong
-- under the limits of the step `limiting`. They keep their order. It never waits, and returns whether it
-- got anywhere. The caller holds the lock on the step's turns.
create or replace function pgflowq.move_to_lanes(
    queue text, lane_name text, is_line boolean, step pgflowq.steps, limiting pgflowq.steps
)
returns boolean
language plpgsql as $$
declare
    batch_size constant integer := 500;
    candidates pgflowq.candidate[];
    idle_lanes text[];
    idle_lines text[];
    leased bigint[];
begin
    if is_line then
        select * into candidates, idle_lanes, idle_lines
        from pgflowq.offer_turns(
            queue, lane_name, jsonb_array_length(pgflowq.keys_of_lane(lane_name, step)), batch_size
        );
    else
        candidates := pgflowq.peek_messages(queue, array[lane_name], array[batch_size], clock_timestamp());
    end if;

    -- Leasing locks the messages without waiting, and the release below ends each lease.
    leased := array(
        select message_id
        from unnest(pgflowq.lease_by_id(queue, array(select message_id from unnest(candidates)), '0s', null))
    );
    perform pgflowq.release_messages(
        queue, array_agg(message_id), null, array_agg(due_at), array_agg(pgflowq.lane_under(limiting, step, lane, body))
    )
    from unnest(candidates) where message_id = any (leased)
    having count(*) > 0;

    if is_line then
        perform pgflowq.end_turns(
            queue, idle_lanes || array(select distinct lane from unnest(candidates)), '{}', idle_lines
        );
    end if;
    return leased <> '{}' or candidates = '{}';
end
$$;

-- The priority of a lane that task_lane has named, and null for any other.
create or replace function pgflowq.priority_of_lane(lane text)
returns integer
language sql immutable
return case when lane ~ '^-?[0-9]{1,3}:.*:.*:' then split_part(lane, ':', 1)::integer end;

-- The id of the step whose tasks wait in a lane, keyed or not. Null if the engine did not name it.
create or replace function pgflowq.step_of_lane(lane text)
returns integer
language sql immutable
return substring(split_part(lane, E'\t', -1) from '^-?\d{1,3}:(\d{1,9}):')::integer;

-- The body of a task's message. It names the task, and the task's row says the rest. Only a map's later
-- items spell out their index: the body is written to the WAL twice, and most tasks are not those.
create or replace function pgflowq.task_body(run_id uuid, step_id integer, task_index integer)
returns jsonb
language sql stable
return case task_index
    when 0 then jsonb_build_object('run_id', run_id, 'step_id', step_id)
    else jsonb_build_object('run_id', run_id, 'step_id', step_id, 'task_index', task_index)
end;
