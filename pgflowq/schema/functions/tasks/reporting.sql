-- Recording what workers report of their tasks.

-- Records a batch of reports, across runs. Returns what became of the tasks that did not complete, for the worker's
-- log. A report with a stale token changes nothing.
--
-- `reports` is an object with:
--   run_ids   The outermost runs of the tasks, as the text of an array.
--   queues    An object for each `queue`. Its `message_ids`, `tokens` and `outputs` are those of the tasks that have
--             completed, the first two as the text of arrays. Its `setbacks` are the others.
--   permits   The tokens of the claims that have taken a limit's permit, if any have, as the text of an array.
create or replace function pgflowq.report_tasks(reports jsonb)
returns table (token bigint, status text, retry_in double precision)
-- The worker has other results to record. The wait is long enough for workers that only take turns at one run.
language plpgsql security definer set lock_timeout = '500ms' as $$
declare
    recorded constant record := record_reports(reports);
begin
    if recorded.unsent is not null then
        perform send_tasks(recorded.unsent);
    end if;
    if recorded.set_back is not null then
        return query select t.token, t.status,
            greatest(case when isfinite(t.queued_at) then date_part('epoch', t.queued_at - now()) end, 0)
        from unnest(recorded.set_back) t;
    end if;
end
$$;

-- report_tasks for completions, and then claim_tasks, in one transaction. The worker may get the tasks that follow
-- its own: see lease_at_once. The claim waits for no lock, so it cannot deadlock while the runs' locks are held.
create or replace function pgflowq.report_and_claim(
    reports jsonb, worker jsonb, queues text[], budgets integer[], bookmarks jsonb default null,
    without_turns text[] default '{}'
)
returns setof claim_row
-- It soon gives up on a run that is locked, since its worker claims nothing else meanwhile.
language plpgsql security definer set lock_timeout = '100ms' as $$
declare
    unsent new_task[] := (record_reports(reports)).unsent;
    claimed claim_row[];
begin
    if unsent is not null then
        select * into unsent, budgets, claimed
        from lease_at_once(jsonb_populate_record(null::claimant, worker), unsent, budgets, queues, bookmarks);
        return query select * from unnest(claimed);
    end if;
    if unsent is not null then
        perform send_tasks(unsent);
        -- A task that must pass a limit, or take its turn, may still be claimed at once.
        queues := queues || array(
            select distinct queue_name from unnest(unsent)
            where queue_name <> all (queues) and worker -> 'budget_of_step' ? step_id::text
        );
    end if;
    if queues <> '{}' then
        return query select * from claim_tasks(worker, queues, budgets, bookmarks, without_turns);
    end if;
end
$$;

-- Records reports and advances their runs. Returns the tasks that did not complete, and the tasks of steps that have
-- become ready, which the caller must send.
create function record_reports(reports jsonb, out set_back task[], out unsent new_task[])
language plpgsql as $$
declare
    batch jsonb;
    tokens bigint[];
    recorded record;
    ended task[];
    whole_runs uuid[];
    setbacks setback[];
    waiting task[];
    endings step_ending[] := '{}';
    abandoned waits[];
    stopped_runs uuid[];
begin
    perform lock_outermost_runs((reports ->> 'run_ids')::uuid[]);
    for place in 0..jsonb_array_length(reports -> 'queues') - 1 loop
        batch := reports -> 'queues' -> place;
        tokens := batch ->> 'tokens';
        if tokens <> '{}' then
            recorded := complete_tasks(batch ->> 'queue', (batch ->> 'message_ids')::bigint[], tokens, batch -> 'outputs');
            ended := ended || recorded.tasks;
            whole_runs := whole_runs || recorded.runs_to_follow_up;
            if recorded.completed < cardinality(tokens) then
                perform forget_stopped_handlers(tokens);
            end if;
        end if;
        if batch -> 'setbacks' <> '[]' then
            setbacks := array(select s from jsonb_populate_recordset(null::setback, batch -> 'setbacks') s);
            recorded := record_setbacks(batch ->> 'queue', setbacks);
            set_back := set_back || recorded.tasks;
            ended := ended || recorded.ended;
            waiting := waiting || recorded.waiting;
        end if;
    end loop;

    if ended is not null then
        select * into endings, abandoned, stopped_runs from end_tasks(ended);
    end if;
    if whole_runs is not null then
        endings := endings || follow_up_runs(whole_runs);
    end if;
    if endings <> '{}' then
        unsent := resolve_steps(endings);
    end if;

    -- What is left is rare, and may stop runs, which must then find all their tasks in the queues.
    if num_nonnulls(abandoned, waiting, stopped_runs) > 0 then
        perform send_tasks(unsent);
        unsent := null;
        perform cancel_waits(abandoned) where abandoned is not null;
        perform start_handler_waits(waiting) where waiting is not null;
        perform advance_stopped_runs(stopped_runs) where stopped_runs is not null;
    end if;
    if reports ? 'permits' then
        perform free_permits((reports ->> 'permits')::bigint[]);
    end if;
end
$$;

-- Deletes the messages whose tokens still hold, and says how many those were.
--
-- A task that is a whole run, and to which nothing unusual has happened, completes its run here. Those of the runs
-- for which there is more to do are returned, and so are the other tasks, for end_tasks.
create function pgflowq_queues.complete_tasks(
    queue text, message_ids bigint[], tokens bigint[], outputs jsonb,
    out completed integer, out runs_to_follow_up uuid[], out tasks task[]
)
language plpgsql as $$
declare
    run_ids uuid[];
begin
    with deleted as materialized (
        delete from this_queue m
        using rows from (unnest(message_ids), unnest(tokens), jsonb_array_elements(outputs)) as given (message_id, token, output)
        where m.msg_id = any (array[given.message_id]) and m.token = given.token
        returning m.run_id, m.step_id, m.task_index, m.attempts, m.lost_leases, m.msg_id, m.worker_id,
            m.enqueued_at, m.due_at, m.claimed_at, m.started_event, m.message, given.output
    ),
    whole as (
        update runs r
        set status = 'completed', finished_at = clock_timestamp(), ended_event = nextval('event_ids'),
            output = jsonb_build_object((select step_name from steps where step_id = m.step_id), m.output),
            task_worker_id = m.worker_id, task_claimed_at = m.claimed_at
        from deleted m
        where m.task_index is null and m.attempts + m.lost_leases = 0
            and r.run_id = any (array[m.run_id]) and r.finished_at is null
            and (m.due_at is null or m.due_at = r.not_before)
        returning r.run_id, m.msg_id, needs_follow_up(r) as needs_follow_up
    )
    select array_agg(run_id), array_agg(run_id) filter (where needs_follow_up),
        case when count(*) < cardinality(tokens) then (
            select array_agg((
                m.run_id, m.step_id, coalesce(m.task_index, 0), 'completed', m.attempts + 1, null, m.lost_leases,
                queue, m.msg_id, null, null, m.worker_id, null,
                m.enqueued_at, coalesce(m.due_at, m.enqueued_at), m.claimed_at, m.started_event,
                m.message, m.output, null, null
            )::task)
            from deleted m where m.task_index is not null or m.msg_id not in (select msg_id from whole)
        ) end
    into run_ids, runs_to_follow_up, tasks from whole;

    completed := coalesce(cardinality(run_ids), 0) + coalesce(cardinality(tasks), 0);
    if run_ids is not null then
        perform announce_completions(run_ids);
    end if;
end
$$;

-- Puts the tasks of attempts that did not complete back into their queue, or else deletes their messages. Returns all
-- whose tokens held, those of them that have ended, and those that have stopped to wait.
create function record_setbacks(
    queue text, setbacks setback[], out tasks task[], out ended task[], out waiting task[]
)
language plpgsql as $$
declare
    held constant task[] := lock_tasks(queue, array(select message_id from unnest(setbacks)));
    requeued task[];
begin
    with reported as materialized (
        select distinct on ((s).token) s, after_setback(t, s, d.step, d.step_kind <> 'failure' and r.has_stopped) as t
        from (select unnest(held), unnest(setbacks)) as pair (t, s),
            lateral (select d as step, kind as step_kind from steps d where step_id = (t).step_id offset 0) d,
            lateral (select finished_at is not null as has_stopped from runs where run_id = (t).run_id offset 0) r
        where (t).token = (s).token
    ),
    remembered as (
        insert into failed_attempts (run_id, step_id, task_index, attempt, worker_id, started_at, error, traceback, misfits)
        select (t).run_id, (t).step_id, (t).task_index, case when (s).outcome <> 'lost' then (t).attempts end,
            (t).worker_id, (t).started_at, (s).error, (s).traceback, (s).misfits
        from reported where (s).outcome in ('failed', 'fatal', 'lost')
    )
    select array_agg(t), array_agg(t) filter (where (t).status <> 'queued'), array_agg(t) filter (where (t).status = 'queued'),
        array_agg(t) filter (where (t).status = 'queued' and (s).outcome = 'waiting')
    into tasks, ended, requeued, waiting from reported;

    if ended is not null then
        perform delete_messages(queue, array(select message_id from unnest(ended)));
    end if;
    if requeued is not null then
        perform requeue_tasks(queue, requeued);
    end if;
    if coalesce(cardinality(tasks), 0) < cardinality(setbacks) then
        perform forget_stopped_handlers(array(select token from unnest(setbacks)));
    end if;
end
$$;

-- What a setback makes of a task: it is queued again, has failed, or is cancelled. A task `is_spared` if its run has
-- stopped and has let its handler finish. One that waits has its calls in `output`.
create function after_setback(inout t task, s setback, step steps, is_spared boolean)
language plpgsql as $$
declare
    -- Losing a worker is rarely the task's fault, so it may lose three without using an attempt.
    most_lost_leases constant integer := 4;
    l lane;
begin
    -- Its attempts keep their numbers, by which a stream's reader tells them apart.
    if (t.attempts > t.forgiven_attempts or t.lost_leases > 0) and has_progressed(t, s.outcome = 'waiting') then
        t.forgiven_attempts := t.attempts;
        t.lost_leases := 0;
    end if;
    t.attempts := t.attempts + (s.outcome in ('failed', 'fatal'))::integer;
    t.lost_leases := t.lost_leases + (s.outcome = 'lost')::integer;
    if s.error is not null then
        t.error := s.error || case when t.lost_leases >= most_lost_leases then format(' (%s times)', t.lost_leases) else '' end;
        t.traceback := s.traceback;
    end if;

    if s.outcome = 'fatal' or t.lost_leases >= most_lost_leases
        or s.outcome = 'failed' and (t.attempts - t.forgiven_attempts >= step.max_attempts or is_spared)
    then
        t.status := 'failed';
        return;
    elsif is_spared then
        t.status := 'cancelled';
        return;
    end if;

    t.status := 'queued';
    t.output := s.output;
    t.queued_at := case
        when s.outcome = 'waiting' then 'infinity'
        when s.due_at is not null then greatest(s.due_at, now())
        when s.outcome in ('failed', 'snoozed') then now() + interval '1s' * coalesce(s.delay, least(
            step.base_delay * (1 + random() / 5) * case step.backoff
                when 'exponential' then 2 ^ least(t.attempts - t.forgiven_attempts - 1, 60) else 1
            end,
            step.max_delay
        ))
        -- It regains its old place.
        else t.queued_at
    end;
    l := lane_named(t.lane);
    l.is_solo := t.lost_leases > 0;
    l.is_declined := l.is_declined or s.outcome = 'declined';
    t.lane := with_keys_of(t.lane, l);
end
$$;

-- Ends the claims on tasks, and gives their messages the tasks' new counts, times and lanes.
create function pgflowq_queues.requeue_tasks(queue text, tasks task[])
returns void
language plpgsql as $$
declare
    keyed lane_head[];
begin
    with updated as (
        update this_queue m
        set vt = t.queued_at, due_at = nullif(t.queued_at, m.enqueued_at), lane = t.lane, read_ct = m.read_ct + 1,
            attempts = t.attempts, forgiven_attempts = t.forgiven_attempts, lost_leases = t.lost_leases,
            claimed_at = null, token = null
        from unnest(tasks) t
        where m.msg_id = any (array[t.message_id])
        returning m.lane, m.vt
    )
    select array_agg((lane, vt, null)::lane_head) filter (where is_keyed(lane)) into keyed from updated;
    perform announce_messages(queue, 'this_queue', keyed);
end
$$;
