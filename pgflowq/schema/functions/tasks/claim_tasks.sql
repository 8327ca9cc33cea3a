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
