-- What a map or a subflow reads: a step's output or else the run's input. Null if it was skipped.
create or replace function pgflowq.step_source(run uuid, source_step integer)
returns jsonb
language plpgsql stable as $$
begin
    if source_step is null then
        return (select input from pgflowq.runs where run_id = run);
    end if;
    return (select output from pgflowq.run_steps where run_id = run and step_id = source_step);
end
$$;
