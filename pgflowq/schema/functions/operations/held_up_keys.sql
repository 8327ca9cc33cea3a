-- Finds up to `most` keys of `ordered_by` whose first run is stuck while others wait behind it. That run:
--
--   * is not due again for longer than `patience`, because of a retry, a snooze or a sleep, or
--   * has waited at one step for that long, for a signal or through retries and snoozes, or
--   * has been running one step for longer than `slow_after`.
--
-- A run that waits for a worker, a queue or a limit is not stuck, since any other would wait as well.
-- Only the oldest 1,000 first runs are checked, and the runs behind each are counted up to 10,000.
create or replace function pgflowq.held_up_keys(patience interval, slow_after interval, most integer)
returns table (flow_name text, key text, run_id uuid, runs_behind bigint, reason text)
language plpgsql security definer as $$
declare
    first_run pgflowq.keyed_runs;
    task record;
    since timestamptz;
    sent_at timestamptz;
    wait record;
    due_at timestamptz;
    causes text[];
begin
    for first_run in
        select * from pgflowq.keyed_runs k
        where k.place = 0
            and exists (select from pgflowq.keyed_runs where lane = k.lane and place > 0 offset 0)
        order by k.run_id limit 1000
    loop
        run_id := first_run.run_id;
        -- The run's own start says nothing, since it may have spent that time waiting for its turn.
        select min(s.started_at) into since from pgflowq.run_steps s
        where s.run_id = first_run.run_id and s.status = 'started'
            and (select queue_name from pgflowq.steps where step_id = s.step_id) is null;
        select t.step_id, t.queue_name, t.message_id into task from pgflowq.unfinished_tasks t
        where t.run_id = first_run.run_id and t.queue_name is not null limit 1;
        due_at := null;
        if found and to_regclass(pgflowq.queue_table(task.queue_name)) is not null then
            execute format(
                $message$
                select enqueued_at, case when headers -> 'leased' is null then vt end
                from %s where msg_id = $1
                $message$,
                pgflowq.queue_table(task.queue_name)
            ) into sent_at, due_at using task.message_id;
            -- This spares the closer look in a queue that is merely behind.
            continue when since is null and due_at <= now();
            select * into wait from pgflowq.open_waits(first_run.run_id, task.step_id, 1);
            if wait.kind in ('signal', 'runs') then
                -- Either may end at any moment, however far off the task's message is due.
                due_at := null;
            end if;
            -- The message is as old as the handler's first pass, however much it has done since.
            since := least(since, coalesce(wait.started_at, sent_at));
        end if;
        continue when (since < now() - patience or due_at > now() + patience) is not true;

        select array_agg(w.cause) filter (where w.cause <> 'runs'), string_agg(w.reason, ' ')
        into causes, reason from pgflowq.why_waiting(first_run.run_id) w;
        continue when not coalesce(causes && '{time, signal}', since < now() - slow_after);

        select r.flow_name, pgflowq.key_of(d.run_keys -> 'ordered_by', r.key_fields) into flow_name, key
        from pgflowq.runs r,
            lateral (select run_keys from pgflowq.steps where version_id = r.version_id limit 1) d
        where r.run_id = first_run.run_id;
        select count(*) into runs_behind
        from (select from pgflowq.keyed_runs where lane = first_run.lane and place > 0 limit 10000) behind;
        return next;
        most := most - 1;
        exit when most <= 0;
    end loop;
end
$$;
