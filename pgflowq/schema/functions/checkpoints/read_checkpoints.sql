-- What earlier passes of one queue's tasks have stored, for their handlers to replay. `tasks` is a JSON
-- array of pgflowq.handler_write. It never waits.
--
-- A row without a name is one of emitted_items, or else its `status` is `lost` or `busy`, as in
-- write_for_handlers.
create or replace function pgflowq.read_checkpoints(queue text, tasks json)
returns table (
    request integer, name text, kind text, status text, value text, place bigint, event_id bigint,
    ended_at float8, seconds_left float8, inside text[], is_many boolean, is_unreached boolean
)
language plpgsql security definer as $$
#variable_conflict use_column
declare
    task pgflowq.handler_write;
    stored record;
    lease text;
begin
    for task in select * from json_populate_recordset(null::pgflowq.handler_write, tasks) loop
        select count(*), max(event_id) filter (where kind <> 'timeout') as latest,
            bool_or(kind <> 'value' and case status
                when 'started' then due_at <= clock_timestamp()
                when 'cancelled' then false
                else ended_event is null
            end) as has_news
        into stored
        from pgflowq.checkpoints
        where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index;

        if stored.has_news then
            lease := (pgflowq.hold_leases(queue, array[task.message_id], array[task.lease_token]))[1];
            if lease <> 'held' then
                request := task.request;
                status := lease;
                return next;
                continue;
            end if;
            perform pgflowq.place_ended_waits(task);
        end if;
        if stored.count > 0 then
            return query
            select task.request, name::text collate "default", kind,
                -- One that has ended this very moment has no place yet, and is left for the next pass.
                case when place is null and status <> 'cancelled' then 'started' else status end,
                value::text, place, event_id,
                extract(epoch from coalesce(finished_at, started_at))::float8,
                extract(epoch from due_at - clock_timestamp())::float8,
                inside, is_many, name in (
                    select name from pgflowq.unreached_checkpoints
                    where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
                )
            from (
                select *, case kind when 'value' then event_id else ended_event end as place
                from pgflowq.checkpoints
                where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
            ) c;
        end if;
        if exists (
            select from pgflowq.stream_items
            where run_id = task.run_id and step_id = task.step_id and task_index = task.task_index
        ) then
            return query
            select task.request, null, kind, null, digests, null::bigint, null::bigint, null::float8,
                null::float8, null::text[], null::boolean, null::boolean
            from pgflowq.emitted_items(task, coalesce(stored.latest, 0));
        end if;
    end loop;
end
$$;
