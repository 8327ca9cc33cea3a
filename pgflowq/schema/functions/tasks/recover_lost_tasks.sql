-- Settles the reports of find_lost_tasks, and returns the tasks that this recovered, with what an
-- on_task_failure hook is told of each. Those of a run that stays locked are left out, and are
-- found again when their new lease ends.
create or replace function pgflowq.recover_lost_tasks(batch jsonb)
returns table (
    run_id text, step_id integer, task_index integer, token bigint, attempt integer,
    queue_name text, message_id bigint, details text, error text, is_last boolean
)
language plpgsql security definer as $$
declare
    locked uuid[] := pgflowq.try_lock_runs(array(
        select distinct (report ->> 'run_id')::uuid from jsonb_array_elements(batch) report
    ));
    reports jsonb := (
        select jsonb_agg(report) from jsonb_array_elements(batch) report
        where (report ->> 'run_id')::uuid = any (locked)
    );
    statuses jsonb;
begin
    if reports is null then
        return;
    end if;
    -- In a statement of its own, so that the next one sees what it has written.
    select jsonb_object_agg(s.token, s.status) into statuses from pgflowq.settle_tasks(reports) s;

    return query
    select lost.run_id::text, lost.step_id, lost.task_index, lost.token, t.attempts + 1,
        t.queue_name, t.message_id,
        pgflowq.with_retry_details(
            pgflowq.run_details(r.environment, r.scheduled_for, r.trace_context, r.status,
                r.failed_step, r.error, r.traceback),
            r.retried_at, t.forgiven_attempts
        ),
        coalesce(t.error, lost.error), statuses ->> lost.token::text <> 'queued'
    from jsonb_populate_recordset(null::pgflowq.report, reports) lost,
        lateral (
            select * from pgflowq.run_tasks own
            where own.run_id = lost.run_id and own.step_id = lost.step_id
                and own.task_index = lost.task_index
            offset 0
        ) t,
        lateral (select * from pgflowq.runs own where own.run_id = lost.run_id offset 0) r
    where statuses ? lost.token::text;
end
$$;
