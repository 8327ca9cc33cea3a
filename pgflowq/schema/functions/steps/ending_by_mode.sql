-- What `when_unmet` or `when_exhausted` makes of a step.
create or replace function pgflowq.ending_by_mode(
    run_id uuid, step_id integer, mode text, reason text, error text, traceback text default null
)
returns pgflowq.step_ending
language sql immutable as $$
    select run_id, step_id, case mode when 'fail' then 'failed' else 'skipped' end, null::jsonb,
        error, traceback, case when mode <> 'fail' then reason end, mode = 'skip-cascade'
$$;
