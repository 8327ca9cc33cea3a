-- For each Celery queue with delayed messages, the seconds until the first and the last of them are due.
create or replace function pgflowq.celery_etas()
returns table (queue text, first_in float8, last_in float8)
language plpgsql stable security definer as $$
begin
    for queue in select pgflowq.celery_task_queues() loop
        execute format(
            $etas$
            select extract(epoch from min(first_at) - now()), extract(epoch from max(last_at) - now())
            from unnest($1) lane, lateral (
                select min(vt), max(vt) from %s
                where headers -> 'leased' is null and coalesce(headers ->> 'lane', '') collate "C" = lane
                    and vt > now() and vt < 'infinity'
            ) m (first_at, last_at)
            $etas$,
            pgflowq.queue_table(queue)
        ) into first_in, last_in using pgflowq.celery_lanes(queue);
        if first_in is not null then
            return next;
        end if;
    end loop;
end
$$;
