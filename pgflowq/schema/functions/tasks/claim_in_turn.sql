-- Claims tasks of a step that has keys or limits, from one of its lanes or from the line of keyed lanes
-- that has that name. The limits and keys are those of the step `limiting`: see limiting_step. It never
-- waits. Also returns in how many seconds to look again.
create or replace function pgflowq.claim_in_turn(
    worker uuid, queue text, lane_name text, is_line boolean, priority integer, step pgflowq.steps,
    limiting pgflowq.steps, wanted integer, lease interval,
    out claimed pgflowq.claim_row[], out wait double precision
)
language plpgsql as $$
declare
    room integer;
    candidates pgflowq.candidate[];
    idle_lanes text[];
    idle_lines text[];
    charges pgflowq.charge[];
    admitted bigint[];
    held pgflowq.held_lane[];
    tokens jsonb;
begin
    claimed := '{}';
    -- One claim at a time moves a step's turns.
    if is_line and not pg_try_advisory_xact_lock(hashtextextended('pgflowq.turns', step.step_id)) then
        wait := 0.005;
    elsif pgflowq.keys_of_lane(lane_name, step) is distinct from limiting.lane_keys then
        wait := case when pgflowq.move_to_lanes(queue, lane_name, is_line, step, limiting) then 0 else 0.02 end;
    elsif limiting.limit_name is not null then
        select * into wait, room from pgflowq.lock_limits(limiting.step_id);
    end if;
    if wait is not null then
        return;
    end if;

    -- One more than there is room for shows how long the rest must wait.
    wanted := least(wanted, room + 1);
    if is_line then
        select * into candidates, idle_lanes, idle_lines
        from pgflowq.offer_turns(queue, lane_name, jsonb_array_length(limiting.lane_keys), wanted);
    else
        candidates := pgflowq.peek_messages(queue, array[lane_name], array[wanted], clock_timestamp());
    end if;

    if limiting.limit_name is null then
        admitted := array(select message_id from unnest(candidates));
    else
        charges := pgflowq.charges_of(step, limiting, candidates);
        select * into admitted, held, wait from pgflowq.admit_tasks(charges);
    end if;
    if admitted <> '{}' then
        claimed := pgflowq.claim_messages(worker, queue, priority, step, pgflowq.lease_by_id(
            queue, admitted, lease, case step.kind when 'single' then worker end
        ));
    end if;

    select jsonb_object_agg(message_id, token) into tokens from unnest(claimed);
    if tokens is not null then
        if charges is not null then
            perform pgflowq.take_permits(
                array(select c from unnest(charges) c where tokens ? c.message_id::text), tokens, lease
            );
        end if;
        claimed := pgflowq.with_key_details(claimed, candidates, charges);
    end if;
    if is_line and (tokens is not null or held <> '{}' or idle_lanes || idle_lines <> '{}') then
        perform pgflowq.end_turns(
            queue,
            idle_lanes || array(
                select lane from unnest(candidates) with ordinality where tokens ? message_id::text
                group by lane order by max(ordinality)
            ),
            held, idle_lines
        );
        wait := coalesce(wait, 0);
    end if;
    -- With nothing claimed and nothing in the way, someone else had the messages locked.
    wait := coalesce(wait, case when tokens is null then 0.02 else 0 end);
end
$$;
