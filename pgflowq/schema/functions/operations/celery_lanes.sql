-- The lanes in which a Celery queue's messages wait, even if it is paused. Each costs one index probe.
-- Priorities make at most 256, so the limit is reached only by lanes that were written by hand.
create or replace function pgflowq.celery_lanes(queue text, out lanes text[])
language plpgsql stable as $$
begin
    execute format(
        $lanes$
        with recursive found (lane) as (
            select min(coalesce(headers ->> 'lane', '') collate "C") from %1$s where headers -> 'leased' is null
            union all
            select (
                select min(coalesce(headers ->> 'lane', '') collate "C") from %1$s
                where headers -> 'leased' is null and coalesce(headers ->> 'lane', '') collate "C" > found.lane
            )
            from found where lane is not null
        )
        select array(select lane from found where lane is not null limit 300)
        $lanes$,
        pgflowq.queue_table(queue)
    ) into lanes;
end
$$;
