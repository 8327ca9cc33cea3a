create or replace function pgflowq.condition_holds(run uuid, step pgflowq.steps)
returns boolean
language plpgsql stable as $$
declare
    subject jsonb;
    -- Outputs can be large, and containment looks only at the keys that a pattern has.
    keys jsonb := coalesce(step.if_pattern, '{}') || coalesce(step.if_not_pattern, '{}');
begin
    if step.depends_on = '{}' then
        subject := pgflowq.step_source(run, null);
    else
        select coalesce(jsonb_object_agg(step_name, output), '{}') into subject
        from pgflowq.steps d, lateral (
            select output from pgflowq.run_steps
            where run_id = run and step_id = d.step_id and status = 'completed' offset 0
        ) s
        where d.step_id = any (step.depends_on) and keys ? step_name;
        if keys ? 'run' then
            subject := subject || jsonb_build_object('run', pgflowq.step_source(run, null));
        end if;
    end if;
    return coalesce(subject @> step.if_pattern, true)
        and not coalesce(subject @> step.if_not_pattern, false);
end
$$;
