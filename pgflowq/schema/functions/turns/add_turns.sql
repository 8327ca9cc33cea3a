-- Gives keyed lanes a turn, and the lines above them too. Whatever may let a lane go on calls this in
-- the same transaction. It only inserts, so it waits for nobody. Lanes without keys are left out.
create or replace function pgflowq.add_turns(queue text, lanes text[], due_at timestamptz[] default null)
returns void
language plpgsql as $$
begin
    with recursive turn (lane, due_at) as (
        select lane, min(greatest(given.due_at, now()))
        from unnest(lanes, due_at) as given (lane, due_at)
        where starts_with(lane, '~')
        group by lane
        union
        select pgflowq.line_of(lane), turn.due_at from turn
        where starts_with(pgflowq.line_of(lane), '~')
    )
    insert into pgflowq.turns (queue_name, line, lane, due_at)
    select queue, pgflowq.line_of(lane), lane, min(turn.due_at) from turn group by lane;
end
$$;
