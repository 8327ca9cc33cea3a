-- Starts the first steps of pending runs, whose locks the caller holds.
create or replace function pgflowq.begin_runs(entries pgflowq.keyed_runs[])
returns void
language plpgsql as $$
declare
    batch record;
    message_ids bigint[];
begin
    -- A queue that was dropped comes back for unfinished work, as in tasks_without_messages.
    perform pgflowq.ensure_queue(queue_name, 'flows')
    from (select distinct queue_name from unnest(entries) where queue_name is not null offset 0) wanted
    where to_regclass(pgflowq.queue_table(queue_name)) is null;

    for batch in
        select d.step_id, d.queue_name, case when e.begins_alone then e.run_id end as alone,
            array_agg(e.run_id) as run_ids, array_agg(r.not_before) as due_at,
            array_agg(pgflowq.task_body(e.run_id, d.step_id, 0)) as bodies,
            array_agg(pgflowq.lane_with_keys(
                pgflowq.task_lane(r.priority, d.step_id, null, r.pinned_commit, r.environment),
                d.lane_keys, r.key_fields
            )) as lanes
        from unnest(entries) e
            cross join lateral (select * from pgflowq.runs where run_id = e.run_id offset 0) r
            left join lateral (
                select step_id, queue_name, lane_keys from (
                    select * from pgflowq.steps where version_id = r.version_id limit 1
                ) first_step
                where is_lone_task and r.selected_steps is null and r.retried_at is null
            ) d on true
        -- A flow whose queue is locked keeps no other from beginning.
        group by 1, 2, 3, r.version_id
        -- One statement's timeout can end only once, and must be blamed on the right runs.
        order by alone nulls last
    loop
        if batch.step_id is null then
            perform pgflowq.begin_flows(batch.run_ids, batch.alone is not null);
            continue;
        end if;
        message_ids := pgflowq.send_messages(batch.queue_name, batch.bodies, batch.lanes, batch.due_at);
        update pgflowq.runs r set task_step_id = batch.step_id, task_message_id = sent.message_id
        from unnest(batch.run_ids, message_ids) as sent (run_id, message_id)
        where r.run_id = any (array[sent.run_id]);
    end loop;
end
$$;
