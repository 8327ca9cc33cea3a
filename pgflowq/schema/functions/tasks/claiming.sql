-- Claiming tasks.

-- Claims due tasks from queues, in the order given, until the worker's budgets are spent.
--
-- `budget_of_step` maps each step that the worker can run to one of its `budgets`. The first is
-- for tasks that get a child to themselves, as any task does that has lost a lease. The second is
-- for steps that the worker only guesses to be short.
--
-- Each queue that was visited gets a row without a task, which says when to look again. Its
-- `details` are the queue's bookmark, to pass back under the queue's name in `bookmarks`.
create or replace function pgflowq.claim_tasks(
    worker uuid, queues text[], budget_of_step jsonb, budgets integer[], lease interval,
    own_commit text default null, pinned_only boolean default false, bookmarks jsonb default null,
    own_environment text default null
)
returns setof pgflowq.claim_row
language plpgsql security definer as $$
declare
    queue text;
    lanes record;
    heads pgflowq.lane_head[];
    head record;
    budgets_before integer[];
    defined record;
    step pgflowq.steps;
    limiting pgflowq.steps;
    budget integer;
    wanted integer;
    wait double precision;
    next_look double precision;
    awaited integer[];
    starved_priority integer;
    claimed pgflowq.claim_row[];
    outlook pgflowq.claim_row;
begin
    perform pgflowq.expire_runs();
    foreach queue in array queues loop
        exit when 0 >= all (budgets);
        next_look := pgflowq.look_again_for_commits(pgflowq.queue_table(queue));
        awaited := '{}';
        starved_priority := null;
        budgets_before := budgets;
        lanes := pgflowq.read_lanes(queue, '', bookmarks -> queue, budgets);
        heads := lanes.heads;
        if lanes.has_turns then
            -- The tasks of runs that begin now are announced like any others.
            next_look := least(next_look, pgflowq.begin_due_runs());
            heads := heads || pgflowq.lines_of_queue(queue);
        end if;

        for head in
            select * from pgflowq.servable_lanes(heads, budget_of_step, own_commit, pinned_only, own_environment) l
            order by l.priority desc nulls first, random()
        loop
            wait := extract(epoch from head.due_at - clock_timestamp());
            if wait > 0 then
                next_look := least(next_look, wait);
                continue;
            end if;

            if head.priority is null then
                perform pgflowq.return_messages(queue, pgflowq.read_task_messages(
                    pgflowq.lease_messages(queue, head.lane, head.due_at, 100, lease, null, head.message_id)
                ));
                next_look := least(next_look, 0.02);
                continue;
            end if;

            continue when head.priority < starved_priority;
            budget := case when head.is_solo then 1 else (budget_of_step -> head.step_key)::integer end;
            if budget = 2 then
                -- A claim ends a run's expiry, so a guess must not claim one that would then wait.
                budget := case when exists (select from pgflowq.expiring_runs) then 1 else 2 end;
            end if;
            wanted := budgets[budget];
            if wanted <= 0 then
                awaited := awaited || budget;
                starved_priority := head.priority;
                continue;
            end if;

            select d as step, exists (select from pgflowq.changed_limits where step_id = d.step_id) as has_changes
            into defined from pgflowq.steps d where d.step_id = head.step_key::integer;
            step := defined.step;
            limiting := step;
            if defined.has_changes then
                select * into limiting from pgflowq.steps
                where step_id = (select pgflowq.limiting_step(step.step_id, head.lane));
            end if;
            if limiting.limit_name is null and head.message_id is not null then
                claimed := pgflowq.claim_messages(worker, queue, head.priority, step, pgflowq.lease_messages(
                    queue, head.lane, head.due_at, wanted, lease,
                    case step.kind when 'single' then worker end, head.message_id
                ));
                if cardinality(claimed) = wanted then
                    wait := 0;
                else
                    wait := extract(epoch from pgflowq.next_due_in_lane(
                        queue, (head.lane, head.due_at, head.message_id)
                    ) - clock_timestamp());
                    -- A message that is due already is locked by someone who will most likely take it.
                    wait := case when wait <= 0 then 0.02 else wait end;
                end if;
            else
                select * into claimed, wait from pgflowq.claim_in_turn(
                    worker, queue, head.lane, head.message_id is null, head.priority, step, limiting, wanted, lease
                );
            end if;
            next_look := least(next_look, wait);
            budgets[budget] := budgets[budget] - cardinality(claimed);
            if budgets[budget] = 0 then
                starved_priority := head.priority;
            end if;
            return query select * from unnest(claimed);
        end loop;

        if lanes.is_sample then
            if budgets = budgets_before and awaited = '{}' then
                -- Lanes that cannot be taken from must not hide the others.
                return query select * from pgflowq.claim_tasks(
                    worker, array[queue], budget_of_step, budgets, lease, own_commit, pinned_only, '{}',
                    own_environment
                );
                return;
            end if;
            next_look := least(next_look, case budgets when budgets_before then 0.02 else 0 end);
        elsif cardinality(lanes.heads) > 32 and lanes.bookmark is null and bookmarks is not null then
            select jsonb_build_object('after_lane', '') into lanes.bookmark
            from unnest(lanes.heads) h where h.due_at <= clock_timestamp() having count(*) > 32;
        end if;

        outlook.queue_name := queue;
        outlook.details := lanes.bookmark;
        outlook.look_again_in := next_look;
        outlook.awaited_budgets := awaited;
        return next outlook;
    end loop;
end
$$;

-- Those of the lanes that a worker can take from. One without a priority is none of the engine's
-- making, and any worker clears it.
create or replace function pgflowq.servable_lanes(
    heads pgflowq.lane_head[], steps jsonb, own_commit text, pinned_only boolean, own_environment text
)
returns table (
    lane text, due_at timestamptz, message_id bigint, priority integer, step_key text, is_solo boolean
)
language sql stable
begin atomic
    select l.*, split_part(l.lane, ':', 2), l.lane like '%:solo'
    from (select h.*, pgflowq.priority_of_lane(h.lane) as priority from unnest(heads) h) l
    where l.priority is null or pgflowq.can_serve_lane(l.lane, steps, own_commit, pinned_only, own_environment);
end;

-- Claims tasks of a step that has keys or limits, from one of its lanes or from the line of keyed lanes
-- that has that name. The limits and keys are those of the step `limiting`: see limiting_step. It never
-- waits. Also returns in how many seconds to look again.
create or replace function pgflowq.claim_in_turn(
    worker uuid, queue text, lane_name text, is_line boolean, priority integer, step pgflowq.steps,
    limiting pgflowq.steps, wanted integer, lease interval,
    out claimed pgflowq.claim_row[], out wait double precision
)
language plpgsql as $$
declare
    room integer;
    candidates pgflowq.candidate[];
    idle_lanes text[];
    idle_lines text[];
    charges pgflowq.charge[];
    admitted bigint[];
    held pgflowq.held_lane[];
    tokens jsonb;
begin
    claimed := '{}';
    -- One claim at a time moves a step's turns.
    if is_line and not pg_try_advisory_xact_lock(hashtextextended('pgflowq.turns', step.step_id)) then
        wait := 0.005;
    elsif pgflowq.keys_of_lane(lane_name, step) is distinct from limiting.lane_keys then
        wait := case when pgflowq.move_to_lanes(queue, lane_name, is_line, step, limiting) then 0 else 0.02 end;
    elsif limiting.limit_name is not null then
        select * into wait, room from pgflowq.lock_limits(limiting.step_id);
    end if;
    if wait is not null then
        return;
    end if;

    -- One more than there is room for shows how long the rest must wait.
    wanted := least(wanted, room + 1);
    if is_line then
        select * into candidates, idle_lanes, idle_lines
        from pgflowq.offer_turns(queue, lane_name, jsonb_array_length(limiting.lane_keys), wanted);
    else
        candidates := pgflowq.peek_messages(queue, array[lane_name], array[wanted], clock_timestamp());
    end if;

    if limiting.limit_name is null then
        admitted := array(select message_id from unnest(candidates));
    else
        charges := pgflowq.charges_of(step, limiting, candidates);
        select * into admitted, held, wait from pgflowq.admit_tasks(charges);
    end if;
    if admitted <> '{}' then
        claimed := pgflowq.claim_messages(worker, queue, priority, step, pgflowq.lease_by_id(
            queue, admitted, lease, case step.kind when 'single' then worker end
        ));
    end if;

    select jsonb_object_agg(message_id, token) into tokens from unnest(claimed);
    if tokens is not null then
        if charges is not null then
            perform pgflowq.take_permits(
                array(select c from unnest(charges) c where tokens ? c.message_id::text), tokens, lease
            );
        end if;
        claimed := pgflowq.with_key_details(claimed, candidates, charges);
    end if;
    if is_line and (tokens is not null or held <> '{}' or idle_lanes || idle_lines <> '{}') then
        perform pgflowq.end_turns(
            queue,
            idle_lanes || array(
                select lane from unnest(candidates) with ordinality where tokens ? message_id::text
                group by lane order by max(ordinality)
            ),
            held, idle_lines
        );
        wait := coalesce(wait, 0);
    end if;
    -- With nothing claimed and nothing in the way, someone else had the messages locked.
    wait := coalesce(wait, case when tokens is null then 0.02 else 0 end);
end
$$;

-- Claims the tasks of messages that a worker has just leased. An embedded task's claim is written in its
-- message alone, and any other's in its row. It never waits: a message whose row is locked goes
-- back. Small payloads come along, and a null one is fetched when it is needed.
create or replace function pgflowq.claim_messages(
    worker uuid, queue text, lane_priority integer, step pgflowq.steps, leased pgflowq.leased_message[]
)
returns pgflowq.claim_row[]
language plpgsql as $$
declare
    messages pgflowq.task_message[] := pgflowq.read_task_messages(leased);
    claimed pgflowq.claim_row[] := '{}';
begin
    if exists (select from pgflowq.expiring_runs) then
        messages := pgflowq.begin_in_time(queue, messages);
    end if;
    if step.kind = 'single' and step.queue_name = queue then
        claimed := array(
            select (
                queue, null, null, lane_priority, m.message_id, m.lease_token, m.run_id::text,
                step.step_id, 0, m.claim_token, 1, 0, null, pgflowq.small_text(r.input),
                case when step.depends_on <> '{}'
                    then (select * from pgflowq.small_text_of_outputs(r.run_id, step.depends_on))
                end,
                pgflowq.run_details(r.environment, r.scheduled_for, r.trace_context, r.status,
                    r.failed_step, r.error, r.traceback)
            )::pgflowq.claim_row
            from unnest(messages) m,
                lateral (select * from pgflowq.runs where run_id = m.run_id offset 0) r
            where r.finished_at is null and m.message_id = case r.task_step_id
                when step.step_id then r.task_message_id
                else (
                    select message_id from pgflowq.run_steps
                    where run_id = m.run_id and step_id = step.step_id and finished_at is null
                )
            end
        );
        if cardinality(claimed) = cardinality(messages) then
            return claimed;
        end if;
    end if;

    with pair as materialized (
        select m.lease_token, (
            select t.ctid from pgflowq.run_tasks t
            where t.run_id = m.run_id and t.step_id = step.step_id and t.task_index = m.task_index
                and t.message_id = m.message_id and t.queue_name = queue and t.finished_at is null
            for no key update skip locked
        ) as task_row
        from unnest(messages) m
    ),
    started as (
        update pgflowq.run_tasks t
        set status = 'started', token = nextval('pgflowq.claim_tokens'), worker_id = worker,
            started_at = clock_timestamp()
        from pair
        where t.ctid = pair.task_row
        returning t.message_id, pair.lease_token, t.run_id, t.task_index, t.token, t.attempts,
            t.forgiven_attempts, t.lost_leases, pgflowq.small_text(t.input) as item
    )
    select claimed || array(
        select (
            queue, null, null, lane_priority, t.message_id, t.lease_token, t.run_id::text,
            step.step_id, t.task_index, t.token, t.attempts + 1, t.lost_leases, t.item,
            case when step.kind <> 'map' then pgflowq.small_text(r.input) end,
            case when step.kind <> 'map' and step.depends_on <> '{}'
                then (select * from pgflowq.small_text_of_outputs(t.run_id, step.depends_on))
            end,
            pgflowq.with_retry_details(
                pgflowq.run_details(r.environment, r.scheduled_for, r.trace_context, r.status,
                    r.failed_step, r.error, r.traceback),
                r.retried_at, t.forgiven_attempts
            )
        )::pgflowq.claim_row
        from started t, lateral (select * from pgflowq.runs where run_id = t.run_id offset 0) r
    ) into claimed;

    if cardinality(claimed) < cardinality(messages) then
        perform pgflowq.return_messages(queue, array(
            select m from unnest(messages) m
            where m.message_id not in (select message_id from unnest(claimed))
        ));
    end if;
    return claimed;
end
$$;

-- The tasks that messages claim to be. Anyone can send to a PGMQ queue, so a batch that cannot
-- be read is halved until the unreadable ones stand alone. They name no task.
create or replace function pgflowq.read_task_messages(leased pgflowq.leased_message[])
returns pgflowq.task_message[]
language plpgsql immutable as $$
declare
    half integer := cardinality(leased) / 2;
begin
    return array(
        select (
            message_id, lease_token, (body ->> 'run_id')::uuid,
            (body -> 'step_id')::integer, coalesce((body -> 'task_index')::integer, 0), claim_token
        )::pgflowq.task_message
        from unnest(leased)
    );
exception when data_exception or feature_not_supported then
    if half = 0 then
        return array[
            (leased[1].message_id, leased[1].lease_token, null, null, null, null)
            ::pgflowq.task_message
        ];
    end if;
    return pgflowq.read_task_messages(leased[:half])
        || pgflowq.read_task_messages(leased[half + 1:]);
end
$$;

-- Lets go of leased messages that started nothing: back into the queue if their task is
-- unfinished, and otherwise to the dead letters.
create or replace function pgflowq.return_messages(queue text, messages pgflowq.task_message[])
returns void
language plpgsql as $$
declare
    batch record;
begin
    for batch in
        select t.run_id is not null as has_task, array_agg(m.message_id) as message_ids,
            array_agg(m.lease_token) as lease_tokens, array_agg(t.lane) as lanes,
            array_agg('it belongs to no unfinished task'::text) as reasons
        from unnest(messages) m left join lateral (
            select run_id, coalesce(lane, pgflowq.lane_of_embedded_task(run_id, step_id)) as lane
            from pgflowq.unfinished_tasks
            where run_id = m.run_id and step_id = m.step_id and task_index = m.task_index
                and queue_name = queue and message_id = m.message_id
            offset 0
        ) t on true
        group by 1
    loop
        if batch.has_task then
            perform pgflowq.release_messages(
                queue, batch.message_ids, batch.lease_tokens, null, batch.lanes
            );
        else
            perform pgflowq.move_to_dead_letters(
                queue, batch.message_ids, batch.lease_tokens, batch.reasons
            );
        end if;
    end loop;
end
$$;
