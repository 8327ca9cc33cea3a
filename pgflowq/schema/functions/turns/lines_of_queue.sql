-- The lines of a queue in which keyed lanes wait, each with the time of its first turn. They have the
-- names and the form of the queue's other lanes, but no first message.
create or replace function pgflowq.lines_of_queue(queue text, out heads pgflowq.lane_head[])
language plpgsql as $$
declare
    head pgflowq.lane_head := ('', null, null);
begin
    heads := '{}';
    loop
        select line, due_at, null into head from pgflowq.turns
        where queue_name = queue and line > head.lane and line < '~'
        order by line, due_at
        limit 1;
        exit when not found;
        heads := heads || head;
    end loop;
end
$$;
