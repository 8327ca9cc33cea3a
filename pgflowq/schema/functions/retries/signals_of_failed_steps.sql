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
