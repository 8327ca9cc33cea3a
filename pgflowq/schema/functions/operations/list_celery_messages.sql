-- A page of the Celery messages that are 'waiting', 'scheduled' or 'reserved', in the order of (at, message_id,
-- queue) and after the given values of those. No index has the tasks' names, so it looks at `reach`
-- messages at most. If it gets that far, the last row is where it stopped, with no `task` unless that matches.
create or replace function pgflowq.list_celery_messages(
    state text, only_queue text, name_part text, after_at timestamptz, after_id bigint, after_queue text,
    wanted integer, reach integer
)
returns table (at timestamptz, message_id bigint, queue text, task jsonb, is_last_seen boolean)
language plpgsql security definer as $$
declare
    -- The years are those that Python can read.
    earliest constant timestamptz := greatest(after_at, case state when 'scheduled' then now() end, '0002-01-01');
    latest constant timestamptz := case state when 'waiting' then now() else '9999-12-30' end;
    each_queue constant text := case state
        when 'reserved' then $reserved$(
            select enqueued_at, msg_id, %1$L::text, $7 is null or strpos(message #>> '{headers,task}', $7) > 0
            from (select * from %2$s where headers -> 'leased' is not null offset 0) leased
            where enqueued_at between $1 and $2 and (enqueued_at, msg_id, %1$L) > ($3, $4, $5)
            order by enqueued_at, msg_id limit $6
        )$reserved$
        else $unleased$(
            select m.* from unnest(pgflowq.celery_lanes(%1$L)) lane, lateral (
                select vt, msg_id, %1$L::text, $7 is null or strpos(message #>> '{headers,task}', $7) > 0
                from %2$s
                where headers -> 'leased' is null and coalesce(headers ->> 'lane', '') collate "C" = lane
                    and vt <= $2 and (vt, msg_id) >= ($1, $4) and (vt, msg_id, %1$L) > ($3, $4, $5)
                order by vt, msg_id limit $6
            ) m
        )$unleased$
    end;
    all_queues constant text := (
        select string_agg(format(each_queue, name, pgflowq.queue_table(name)), ' union all ')
        from pgflowq.celery_task_queues() name where name = coalesce(only_queue, name)
    );
begin
    if all_queues is null then
        return;
    end if;
    return query execute format(
        $page$
        select at, id, queue, case when matches then pgflowq.describe_celery_message(queue, id) end, place = $6
        from (
            select * from (
                select *, row_number() over (order by at, id, queue) as place
                from (%s) m (at, id, queue, matches)
                order by at, id, queue limit $6
            ) seen
            where matches or place = $6
            limit $8
        ) page
        $page$,
        all_queues
    ) using earliest, latest, coalesce(after_at, '-infinity'), coalesce(after_id, 0), coalesce(after_queue, ''),
        reach, name_part, wanted;
end
$$;
