-- Records reports and advances their runs, whose locks the caller holds. Returns the tasks that
-- did not complete.
create or replace function pgflowq.apply_reports(reports pgflowq.report[])
returns pgflowq.settled_task[]
language plpgsql as $$
declare
    batch record;
    with_rows pgflowq.report[];
    embedded pgflowq.ended_claim[];
    recorded record;
    waiting pgflowq.report[];
    in_failure_handlers uuid[];
begin
    for batch in
        select d.queue_name, t.is_whole_run, array_agg(r) as reports,
            array_agg(t.message_id) as message_ids,
            array_agg(r.run_id) filter (where d.kind = 'failure') as in_failure_handlers,
            -- An output that may fail its step is no usual completion.
            r.outcome = 'completed' and coalesce(pg_column_size(r.output), 0) < 65536
                and (not d.feeds_map or jsonb_typeof(r.output) = 'array') is true as is_usual
        from unnest(reports) r
            cross join lateral (
                select queue_name, kind, feeds_map from pgflowq.steps where step_id = r.step_id offset 0
            ) d
            left join lateral (
                select * from pgflowq.embedded_tasks
                where d.kind = 'single' and run_id = r.run_id and step_id = r.step_id limit 1
            ) t on true
        group by d.queue_name, t.is_whole_run, is_usual
        -- A batch may hold a task's completion and a stale report. The first must find it embedded.
        order by is_usual desc
    loop
        in_failure_handlers := in_failure_handlers || batch.in_failure_handlers;
        if batch.is_whole_run is null then
            with_rows := with_rows || batch.reports;
        elsif batch.is_usual then
            embedded := embedded || pgflowq.complete_embedded_tasks(
                batch.queue_name, batch.reports, batch.message_ids, batch.is_whole_run
            );
        else
            with_rows := with_rows || batch.reports;
            perform pgflowq.separate_tasks(array(
                select (run_id, step_id)::pgflowq.step_ref from unnest(batch.reports)
                except
                select (run_id, step_id)::pgflowq.step_ref from unnest(embedded)
            ));
        end if;
    end loop;

    if with_rows is null then
        if embedded is not null then
            perform pgflowq.advance_runs(embedded => embedded);
        end if;
        return null;
    end if;
    recorded := pgflowq.record_in_task_rows(with_rows);
    perform pgflowq.advance_runs(recorded.endings, embedded => embedded);
    if recorded.stopped_runs is not null then
        perform pgflowq.cancel_idle_steps(recorded.stopped_runs);
        perform pgflowq.start_failure_steps(recorded.stopped_runs);
        perform pgflowq.notify_at_commit('pgflowq_steps');
    end if;
    perform pgflowq.abandon_waits(with_rows);
    if recorded.incomplete is not null then
        waiting := array(
            select r from unnest(with_rows) r
            where outcome = 'waiting' and (token in (select token from unnest(recorded.incomplete))) is true
                -- Another report of the batch may have stopped the run.
                and 'queued' = (
                    select status from pgflowq.run_tasks
                    where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                )
        );
    end if;
    if waiting <> '{}' then
        perform pgflowq.start_checkpoints(waiting);
    end if;
    if recorded.stopped_runs || in_failure_handlers is not null then
        perform pgflowq.outdate_snapshots(recorded.stopped_runs || in_failure_handlers);
        perform pgflowq.release_keys(pgflowq.outermost_runs(recorded.stopped_runs || in_failure_handlers));
    end if;
    return recorded.incomplete;
end
$$;
