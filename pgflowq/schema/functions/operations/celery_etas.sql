-- For each Celery queue with delayed messages, the seconds until the first and the last of them are due.
create or replace function pgflowq.celery_etas()
returns table (queue text, first_in float8, last_in float8)
language plpgsql stable security definer as $$
begin
    for queue in select pgflowq.celery_task_queues() loop
        execute format(
            $etas$
            with delayed as not materialized (
                select coalesce(headers ->> 'lane', '') collate "C" as lane, vt from %s
                where headers -> 'leased' is null and vt > now() and vt < 'infinity'
            )
            select extract(epoch from min((select vt from delayed where lane = l order by vt limit 1)) - now()),
                extract(epoch from max((select vt from delayed where lane = l order by vt desc limit 1)) - now())
            from unnest($1) l
            $etas$,
            pgflowq.queue_table(queue)
        ) into first_in, last_in using pgflowq.celery_lanes(queue);
        if first_in is not null then
            return next;
        end if;
    end loop;
end
$$;
