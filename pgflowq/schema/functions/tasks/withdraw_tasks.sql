-- Ends the unfinished tasks of steps as `cancelled` or `skipped`, takes their messages out of
-- their queues and cancels their subflows and child runs. A cancel spares running uninterruptible
-- handlers.
create or replace function pgflowq.withdraw_tasks(steps pgflowq.step_ref[], new_status text)
returns void
language plpgsql as $$
declare
    children constant pgflowq.run_stop[] := pgflowq.cancel_checkpoints(steps);
    batch record;
begin
    if children is not null then
        perform pgflowq.stop_runs(children);
    end if;
    for batch in
        with step as materialized (
            select s.run_id, s.step_id,
                new_status = 'cancelled'
                    and not (select interruptible from pgflowq.steps where step_id = s.step_id)
                    as spares
            from unnest(steps) s
        ),
        withdrawn as (
            update pgflowq.run_tasks t
            set spared = s.spares and t.status = 'started',
                status = case when s.spares and t.status = 'started' then 'started' else new_status end,
                finished_at = case
                    when not (s.spares and t.status = 'started') then clock_timestamp()
                end
            from step s
            where t.run_id = any (array[s.run_id]) and t.step_id = s.step_id
                and t.status in ('queued', 'started')
            returning t.*
        )
        select queue_name, array_agg(message_id) as message_ids, count(token) > 0 as any_running,
            array_agg(run_id) as run_ids, array_agg(token) as tokens,
            array_agg(distinct lane) filter (where starts_with(lane, '~')) as keyed_lanes,
            array_agg((child_run_id, 'cancelled', null, null, null)::pgflowq.run_stop)
                filter (where child_run_id is not null) as subflows
        from withdrawn
        where not spared
        group by queue_name
    loop
        if batch.queue_name is null then
            perform pgflowq.stop_runs(batch.subflows);
            continue;
        end if;
        if batch.any_running then
            perform pgflowq.await_handlers(batch.queue_name, batch.run_ids, batch.tokens, batch.message_ids);
            perform pgflowq.notify_at_commit('pgflowq_withdrawn');
        end if;
        perform pgflowq.delete_messages(batch.queue_name, batch.message_ids);
        if batch.keyed_lanes is not null then
            -- A lane's turn may be years off. The next claim finds it empty, and forgets it.
            perform pgflowq.add_turns(batch.queue_name, batch.keyed_lanes);
        end if;
    end loop;
end
$$;
