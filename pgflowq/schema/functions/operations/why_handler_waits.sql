-- A sentence on what a step's handler has stopped to wait for, or nulls if there is nothing. See why_waiting.
create or replace function pgflowq.why_handler_waits(run uuid, step pgflowq.steps, out cause text, out reason text)
language plpgsql as $$
declare
    wait record;
    subject text := format('Step "%s"', step.step_name);
    child uuid;
begin
    select * into wait from pgflowq.open_waits(run, step.step_id, 1);
    if not found then
        return;
    elsif step.kind = 'map' then
        subject := format(
            '%s %s of step "%s"', case when step.batch_size is null then 'Item' else 'Batch' end,
            wait.task_index, step.step_name
        );
    end if;

    if wait.kind = 'sleep' then
        cause := 'time';
        reason := format('%s sleeps until %s.', subject, pgflowq.time_in_words(wait.due_at));
    elsif wait.kind = 'signal' then
        cause := 'signal';
        reason := format(
            '%s waits for the signal "%s"%s.', subject, wait.name, ' until ' || pgflowq.time_in_words(wait.due_at)
        );
    else
        select id into child
        from unnest((
            select child_run_ids from pgflowq.checkpoints
            where run_id = run and step_id = step.step_id and task_index = wait.task_index
                and name = wait.name collate "C"
        )) id
        where exists (select from pgflowq.runs where run_id = id and finished_at is null offset 0)
        limit 1;
        select w.cause, w.reason into cause, reason from pgflowq.why_waiting(child) w limit 1;
        cause := coalesce(cause, 'runs');
        reason := format(
            '%s waits for %s.%s', subject,
            case wait.remaining_runs
                when 1 then concat('1 child run', ', run ' || child)
                else concat(to_char(wait.remaining_runs, 'FM9,999,999,999'), ' child runs', ', such as run ' || child)
            end,
            ' ' || reason
        );
    end if;
end
$$;
