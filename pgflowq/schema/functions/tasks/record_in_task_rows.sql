-- Records reports on tasks that have rows of their own. Returns the endings of the steps that this
-- finishes, the tasks that did not complete, and the stopped runs in which a spared handler ended.
create or replace function pgflowq.record_in_task_rows(
    reports pgflowq.report[],
    out endings pgflowq.step_ending[], out incomplete pgflowq.settled_task[], out stopped_runs uuid[]
)
language plpgsql as $$
declare
    finished pgflowq.settled_task[];
    batch record;
    has_items boolean := false;
begin
    endings := '{}';
    with completed as (
        update pgflowq.run_tasks t
        set status = 'completed', output = coalesce(r.output, 'null'), attempts = t.attempts + 1,
            error = null, traceback = null, finished_at = clock_timestamp()
        from unnest(reports) r
        where t.run_id = any (array[r.run_id]) and t.step_id = r.step_id
            and t.task_index = r.task_index and t.token = r.token and t.status = 'started'
            and r.outcome = 'completed'
        returning (
            t.run_id, t.step_id, t.token, t.status, t.input is not null, t.spared,
            t.queue_name, t.message_id, null, null, coalesce(r.output, 'null'), null, null
        )::pgflowq.settled_task as task
    )
    select array(select task from completed) into finished;

    if cardinality(finished) < cardinality(reports) then
        incomplete := pgflowq.record_incomplete_attempts(reports);
        if cardinality(finished) + coalesce(cardinality(incomplete), 0) < cardinality(reports) then
            -- The other reports are stale, as that of a withdrawn task is.
            perform pgflowq.forget_stopped_handlers(array(select token from unnest(reports)));
        end if;
        finished := finished || array(select s from unnest(incomplete) s where s.status <> 'queued');
    end if;

    for batch in
        select f.queue_name, array_agg(f.message_id) as message_ids, bool_or(f.is_item) as has_items,
            array_agg(f.run_id) filter (where f.spared) as spared_in,
            array_agg(
                (f.run_id, f.step_id, 'completed', f.output, null, null, null, false)
                ::pgflowq.step_ending
            ) filter (where f.status = 'completed' and not f.is_item) as endings
        from unnest(finished) f
        group by f.queue_name
    loop
        if batch.queue_name is not null then
            perform pgflowq.delete_messages(batch.queue_name, batch.message_ids);
        end if;
        endings := endings || batch.endings;
        has_items := has_items or batch.has_items;
        stopped_runs := stopped_runs || batch.spared_in;
    end loop;

    if incomplete is not null then
        endings := endings || array(
            select pgflowq.ending_by_mode(
                s.run_id, s.step_id, d.when_exhausted, 'handler_failed', s.error, s.traceback
            )
            from unnest(incomplete) s,
                lateral (select * from pgflowq.steps where step_id = s.step_id offset 0) d
            where s.status = 'failed' and not d.skips_failed_items
        );
    end if;
    if has_items then
        endings := endings || pgflowq.count_items(finished);
    end if;
end
$$;
