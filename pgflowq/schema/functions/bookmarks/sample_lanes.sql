-- The next few lanes of a flow queue that has many, and the bookmark from which to go on. That is
-- null if these are all. Higher priorities come first, and the lanes of each take turns.
create or replace function pgflowq.sample_lanes(
    short_name text, after_lane text, wanted integer,
    out heads pgflowq.lane_head[], out bookmark jsonb
)
language plpgsql as $$
declare
    -- Each lane may have only one task.
    size constant integer := greatest(16, wanted);
begin
    execute format(
        $sample$
        select array(
            select head from unnest('{9,8,7,6,5,4,3,2,1,0}'::text[]) priority, lateral (
                select h from unnest(pgflowq_queues.lanes_%1$s(priority, priority || $1, $2)) h
                union all
                select h from unnest(pgflowq_queues.lanes_%1$s(priority, priority, $2)) h
                where h.lane collate "C" < priority || $1
            ) in_turn (head)
            limit $2
        )
        $sample$,
        short_name
    ) into heads using substr(after_lane, 2) || chr(1), size;
    if cardinality(heads) = size then
        bookmark := jsonb_build_object('after_lane', heads[size].lane);
    end if;
end
$$;
