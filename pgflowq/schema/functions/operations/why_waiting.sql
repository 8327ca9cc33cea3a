-- Why a run waits: a sentence for the run if it is pending, and otherwise one for each step that waits.
-- It looks at 20 steps, at the last 20 waiting tasks of each, and at a step's last unfinished subflow. A map's
-- items start in order, so the search from the end passes none that have finished while others wait to start.
--
-- The `cause` is `pending`, `signal`, `time` (a retry, a snooze, a delay or a sleep), `queue` (which is
-- paused), `limit`, `worker` or `runs` (child runs that are at work). A subflow or a child run that itself
-- waits passes its cause on.
create or replace function pgflowq.why_waiting(run uuid)
returns table (step_name text, cause text, reason text)
language plpgsql security definer as $$
declare
    entry pgflowq.keyed_runs;
    step pgflowq.steps;
    limiting pgflowq.steps;
    subject text;
    child uuid;
    due pgflowq.candidate[];
    due_at timestamptz;
    is_retry boolean;
    limited text;
begin
    select * into entry from pgflowq.keyed_runs where run_id = run and place > 0 and lane is not null;
    if found then
        return query select null, 'pending', pgflowq.why_pending(entry);
        return;
    end if;

    for step in
        select d.* from pgflowq.steps d
        where d.version_id = (select version_id from pgflowq.runs where run_id = run) and exists (
            select from pgflowq.step_states
            where run_id = run and step_id = d.step_id and status = 'started' offset 0
        )
        order by d.position limit 20
    loop
        step_name := step.step_name;
        subject := format('Step "%s"', step.step_name);
        if step.kind = 'wait' then
            return query select step_name, 'signal', subject || ' waits for its signal.';
            continue;
        elsif step.child_version_id is not null then
            select child_run_id into child from pgflowq.run_tasks
            where run_id = run and step_id = step.step_id and finished_at is null
            order by task_index desc limit 1;
            return query
            select step.step_name, w.cause, format('%s waits for its subflow, run %s. %s', subject, child, w.reason)
            from pgflowq.why_waiting(child) w where child is not null limit 1;
            continue;
        end if;

        select array_agg((
                coalesce(t.lane, pgflowq.lane_of_embedded_task(run, step.step_id)), t.message_id, t.queued_at,
                pgflowq.task_body(run, step.step_id, t.task_index)
            )::pgflowq.candidate) filter (where t.queued_at <= clock_timestamp()),
            min(t.queued_at), bool_and(t.attempts > 0)
        into due, due_at, is_retry
        from (
            select lane, message_id, queued_at, task_index, attempts from pgflowq.step_tasks
            where step.kind <> 'map' and run_id = run and step_id = step.step_id and status = 'queued'
            union all
            (
                select lane, message_id, queued_at, task_index, attempts from pgflowq.run_tasks
                where step.kind = 'map' and run_id = run and step_id = step.step_id and status = 'queued'
                order by task_index desc limit 20
            )
            order by task_index
        ) t;
        continue when due_at is null;
        select * into limiting from pgflowq.steps
        where step_id = (select pgflowq.limiting_step(step.step_id, due[1].lane));
        limited := case when limiting.limit_name is not null then pgflowq.why_limited(step, limiting, due) end;

        if due is null then
            select * into cause, reason from pgflowq.why_handler_waits(run, step);
            if cause is null then
                -- A wait without an end has ended since its task was read, so that time means nothing.
                continue when due_at between now() + interval '36499 days' and now() + interval '36501 days';
                cause := 'time';
                reason := format(
                    '%s %s %s.', subject, case when is_retry then 'will be retried at' else 'is not due until' end,
                    pgflowq.time_in_words(due_at)
                );
            end if;
        elsif (select paused from pgflowq.queues where queue_name = step.queue_name) then
            cause := 'queue';
            reason := format('%s waits in the queue "%s", which is paused.', subject, step.queue_name);
        elsif limited is not null then
            cause := 'limit';
            reason := format('%s waits for %s.', subject, limited);
        else
            cause := 'worker';
            -- A limit that has room at this instant may give it to the tasks that are ahead.
            reason := format(
                '%s waits for a worker of the queue "%s"%s%s.', subject, step.queue_name,
                (select ' in the environment ' || to_json(environment) from pgflowq.runs where run_id = run),
                case when limiting.limit_name is not null then ', or for its turn under a limit' end
            );
        end if;
        return next;
    end loop;
end
$$;
