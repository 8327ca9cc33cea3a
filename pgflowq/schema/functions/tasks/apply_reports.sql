-- Records reports and advances their runs, whose locks the caller holds. Returns the tasks that
-- did not complete.
create or replace function pgflowq.apply_reports(reports pgflowq.report[])
returns pgflowq.settled_task[]
language plpgsql as $$
declare
    recorded record := pgflowq.record_reports(reports);
begin
    perform pgflowq.advance_runs(recorded.endings);
    if recorded.stopped_runs is not null then
        perform pgflowq.cancel_idle_steps(recorded.stopped_runs);
        perform pgflowq.start_failure_steps(recorded.stopped_runs);
        perform pg_notify('pgflowq_steps', '');
    end if;
    return recorded.incomplete;
end
$$;
