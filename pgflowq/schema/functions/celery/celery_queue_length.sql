-- How many messages wait in a queue, due or not.
create or replace function pgflowq.celery_queue_length(queue text)
returns bigint
language plpgsql security definer as $$
declare
    place record := pgflowq.celery_place(queue);
    length bigint := 0;
begin
    if place.store is not null then
        execute format(
            $count$
            select count(*) from %s
            where headers -> 'leased' is null
                and coalesce(headers ->> 'lane', '') collate "C" between $1 and $1 || '~'
            $count$,
            pgflowq.queue_table(place.store)
        ) into length using place.prefix;
    end if;
    return length;
end
$$;
