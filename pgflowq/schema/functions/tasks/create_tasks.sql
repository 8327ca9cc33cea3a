-- Creates tasks and sends their messages, or creates their subflows. Returns the first steps of
-- those subflows, for the caller to start.
create or replace function pgflowq.create_tasks(tasks pgflowq.new_task[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    batch record;
    message_ids bigint[];
    ready pgflowq.step_ref[];
begin
    for batch in
        select d.queue_name, array_agg(t) as tasks,
            array_agg(pgflowq.task_body(t.run_id, t.step_id, t.task_index)) as bodies,
            array_agg(pgflowq.lane_with_keys(
                pgflowq.task_lane(r.priority, t.step_id, t.map_width, r.pinned_commit, r.environment),
                d.lane_keys, r.key_fields, case when d.batch_size is null then t.input end
            )) as lanes,
            array_agg(
                greatest(case when d.kind <> 'failure' then r.not_before end, clock_timestamp())
                + coalesce(d.start_delay, 0) * interval '1s'
            ) as due_at
        from unnest(tasks) t,
            lateral (
                select queue_name, kind, start_delay, lane_keys, batch_size
                from pgflowq.steps where step_id = t.step_id offset 0
            ) d,
            lateral (
                select priority, pinned_commit, environment, not_before, key_fields
                from pgflowq.runs where run_id = t.run_id offset 0
            ) r
        -- A wide map goes in pieces, or the server would hold all its messages many times over.
        group by d.queue_name, case when d.queue_name is not null then t.task_index / 10000 end
        order by d.queue_name, case when d.queue_name is not null then t.task_index / 10000 end
    loop
        if batch.queue_name is null then
            ready := pgflowq.create_subflows(batch.tasks);
            continue;
        end if;
        message_ids := pgflowq.send_messages(
            batch.queue_name, batch.bodies, batch.lanes, batch.due_at
        );
        insert into pgflowq.run_tasks
            (run_id, step_id, task_index, input, queue_name, message_id, lane, queued_at)
        select (t).run_id, (t).step_id, (t).task_index, (t).input,
            batch.queue_name, message_id, lane, due_at
        from (
            select unnest(batch.tasks), unnest(message_ids), unnest(batch.lanes), unnest(batch.due_at)
        ) as sent (t, message_id, lane, due_at);
    end loop;
    return ready;
end
$$;
