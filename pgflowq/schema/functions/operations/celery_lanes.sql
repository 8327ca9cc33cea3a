-- The lanes in which a Celery queue's messages wait, even if it is paused. Each costs one index probe.
-- Priorities make at most 256, so the limit is reached only by lanes that were written by hand.
create or replace function pgflowq.celery_lanes(queue text, out lanes text[])
language plpgsql stable as $$
begin
    execute format(
        $lanes$
        with recursive waiting as not materialized (
            select coalesce(headers ->> 'lane', '') collate "C" as name from %s where headers -> 'leased' is null
        ), found (lane) as (
            (select name from waiting order by name limit 1)
            union all
            select (select name from waiting where name > lane order by name limit 1)
            from found where lane is not null
        )
        select array(select lane from found where lane is not null limit 300)
        $lanes$,
        pgflowq.queue_table(queue)
    ) into lanes;
end
$$;
