-- Cancels the open steps of stopped runs, except where a spared handler is still running.
create or replace function pgflowq.cancel_idle_steps(run_ids uuid[])
returns void
language plpgsql as $$
begin
    update pgflowq.run_steps s
    set status = 'cancelled', expires_at = null,
        finished_at = clock_timestamp(), ended_event = nextval('pgflowq.event_ids')
    where s.run_id = any (run_ids) and s.finished_at is null and not exists (
        select from pgflowq.run_tasks
        where run_id = s.run_id and step_id = s.step_id and status in ('queued', 'started')
        offset 0
    );
end
$$;
