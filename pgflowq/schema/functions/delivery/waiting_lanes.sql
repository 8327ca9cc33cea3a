-- Each lane that has waiting messages, with the time at which its first is due. It costs one
-- index probe for each lane, however long they are. A paused queue shows none. With a
-- prefix, only the lanes that start with it are visited.
create or replace function pgflowq.waiting_lanes(queue text, prefix text default '')
returns table (lane text, due_at timestamptz)
language plpgsql as $$
declare
    short_name text;
begin
    select pgmq_name into short_name from pgflowq.queues where queue_name = queue and not paused;
    if found then
        return query execute 'select * from pgflowq_queues.lanes_' || short_name || '($1)' using prefix;
    end if;
end
$$;
