-- Taking back the signals that a failed step was given.

-- Takes back the signals that a failed step has refused, so that a retry of these runs waits for others.
-- With `ask_again`, it takes back every one that a failed step was given.
create or replace function pgflowq.forget_signals(root_ids uuid[], ask_again boolean)
returns void
language plpgsql as $$
declare
    answered pgflowq.checkpoints[];
begin
    delete from pgflowq.signals s using unnest(root_ids) root, pgflowq.signals_of_failed_steps(root) given
    where s.run_id = any (array[given.run_id]) and s.step_id = given.step_id and (given.is_refused or ask_again);
    if not ask_again then
        return;
    end if;

    answered := array(
        select c from pgflowq.last_waits(array(
            select (run_id, step_id)::pgflowq.step_ref from pgflowq.run_steps
            where status = 'failed' and run_id = any (pgflowq.with_descendants(root_ids))
        )) c
        where c.kind = 'signal'
    );
    perform pgflowq.reopen_checkpoints(answered);
    delete from pgflowq.checkpoint_signals s using unnest(answered) c
    where s.run_id = any (array[c.run_id]) and s.name = c.name;
end
$$;

-- The signals that were given to a failed step, in a run or in its subflows. One `is_refused` if it
-- is known to be the cause: it did not fit the step's annotation, or a map needed an array.
create or replace function pgflowq.signals_of_failed_steps(root uuid)
returns table (run_id uuid, step_id integer, step_name text, is_refused boolean)
language plpgsql stable security definer as $$
#variable_conflict use_column
begin
    return query
    select r.run_id, wait.step_id, wait.step_name, bool_or(
        d.step_id = wait.step_id or pgflowq.misfits_of_step(s.step) && array[
            'outputs.' || wait.step_name, case when d.source_step_id = wait.step_id then 'item' end
        ]
    )
    from (
            select root as run_id
            union all
            select run_id from pgflowq.runs where root_run_id = root
        ) r,
        lateral (select step_id from pgflowq.signals where run_id = r.run_id offset 0) sent,
        lateral (select * from pgflowq.steps where step_id = sent.step_id offset 0) wait,
        lateral (
            select step, step_id, output from pgflowq.run_steps step
            where run_id = r.run_id and status = 'failed' offset 0
        ) s,
        lateral (select * from pgflowq.steps where step_id = s.step_id offset 0) d
    where d.kind <> 'failure' and wait.step_id = any (d.depends_on)
        -- The wait itself fails, and keeps the payload, if it cannot pass that on to a map.
        or d.step_id = wait.step_id and s.output is not null
    group by r.run_id, wait.step_id, wait.step_name;
end
$$;

-- What a failed step was given and could not take, named as in `failed_attempts.misfits`. For a step that runs
-- subflows, that is `item` if one of them failed because it could not take its input.
create or replace function pgflowq.misfits_of_step(step pgflowq.run_steps)
returns text[]
language plpgsql stable as $$
begin
    return array(
        select unnest(misfits) from pgflowq.failed_attempts
        where run_id = step.run_id and step_id = step.step_id and failed_at >= step.started_at
        union
        select 'item'
        from pgflowq.run_tasks t,
            lateral (select s from pgflowq.run_steps s where run_id = t.child_run_id and status = 'failed' offset 0) child,
            lateral (select source_step_id from pgflowq.steps where step_id = (child.s).step_id offset 0) d,
            unnest(pgflowq.misfits_of_step(child.s)) misfit
        where t.run_id = step.run_id and t.step_id = step.step_id and t.status = 'failed'
            and (misfit = 'input' or misfit = 'item' and d.source_step_id is null)
    );
end
$$;

-- The completed waits whose signal has been taken back, and the steps after them that did no work
-- because of it: those that were skipped, and maps that had no item.
create or replace function pgflowq.steps_to_ask_again(run_ids uuid[])
returns pgflowq.step_ref[]
language plpgsql stable as $$
begin
    return array(
        with recursive undone as (
            select s.run_id, s.step_id
            from pgflowq.run_steps s
            where s.run_id = any (run_ids) and s.status = 'completed'
                and (select kind from pgflowq.steps where step_id = s.step_id) = 'wait'
                and not exists (
                    select from pgflowq.signals where run_id = s.run_id and step_id = s.step_id
                    offset 0
                )
            union
            select s.run_id, s.step_id
            from undone u,
                lateral (select * from pgflowq.steps where step_id = u.step_id offset 0) d,
                lateral (
                    select * from pgflowq.run_steps
                    where run_id = u.run_id
                        and step_id = any (d.sole_dependents || d.shared_dependents)
                    offset 0
                ) s
            where s.status = 'skipped' or s.total_tasks = 0
        )
        select (run_id, step_id)::pgflowq.step_ref from undone
    );
end
$$;
