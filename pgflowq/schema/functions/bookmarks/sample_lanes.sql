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
    -- `;` comes just after `:`, so each step skips all the lanes of one priority.
    execute format(
        $sample$
        with recursive first_lane (lane) as (
            select (pgflowq_queues.lanes_%1$s('', '', 1))[1].lane
            union all
            select (pgflowq_queues.lanes_%1$s('', split_part(lane, ':', 1) || ';', 1))[1].lane
            from first_lane where lane is not null
        )
        select array(
            select head from (
                select priority || ':' from first_lane, pgflowq.priority_of_lane(lane) priority
                where priority is not null order by priority desc
            ) present (prefix), lateral (
                select h from unnest(pgflowq_queues.lanes_%1$s(prefix, prefix || $1, $2)) h
                union all
                select h from unnest(pgflowq_queues.lanes_%1$s(prefix, prefix, $2)) h
                where h.lane collate "C" < prefix || $1
            ) in_turn (head)
            limit $2
        )
        $sample$,
        short_name
    ) into heads using substr(after_lane, strpos(after_lane, ':') + 1) || chr(1), size;
    if cardinality(heads) = size then
        bookmark := jsonb_build_object('after_lane', heads[size].lane);
    end if;
end
$$;
