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
