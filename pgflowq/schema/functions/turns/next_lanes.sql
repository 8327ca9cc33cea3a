-- The lanes whose turn it is in each of `lines`, in order, and `most` of each at most. The caller holds
-- the lock of the lines, and ends the turns that it uses.
create or replace function pgflowq.next_lanes(queue text, lines text[], most integer)
returns text[]
language plpgsql as $$
declare
    asked_at constant timestamptz := clock_timestamp();
    lanes text[];
    repeated text[];
begin
    loop
        lanes := array(
            select t.lane from unnest(lines) as wanted (line), lateral (
                select lane from pgflowq.turns
                where queue_name = queue and line = wanted.line and due_at <= asked_at
                order by due_at limit most
            ) t
        );
        repeated := array(select lane from unnest(lanes) lane group by lane having count(*) > 1);
        exit when repeated = '{}';
        -- A lane that was sent to a thousand times has a thousand turns, and keeps the first.
        delete from pgflowq.turns where ctid = any (array(
            select later.ctid from unnest(repeated) as r (lane), lateral (
                select ctid from pgflowq.turns where lane = r.lane order by due_at offset 1
            ) later
        ));
    end loop;
    return lanes;
end
$$;
