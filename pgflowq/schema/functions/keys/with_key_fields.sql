-- Fills in the labels and key fields of new runs, from their flow's `run_keys`. A field is looked for in
-- the labels that the run was given, then in its input, and then in its task's default arguments.
create or replace function pgflowq.with_key_fields(new_runs pgflowq.new_run[], run_keys jsonb)
returns pgflowq.new_run[]
language plpgsql immutable as $$
declare
    fields constant text[] := array(select jsonb_array_elements_text(run_keys -> 'fields'));
    run pgflowq.new_run;
    field text;
    value text;
    filled pgflowq.new_run[] := '{}';
begin
    foreach run in array new_runs loop
        run.key_fields := '{}';
        foreach field in array fields loop
            value := pgflowq.field_text(coalesce(
                run.labels -> field, run.input #> string_to_array(field, '.'),
                run_keys -> 'defaults' -> field
            ));
            continue when value is null;
            run.key_fields := run.key_fields || jsonb_build_object(field, value);
            if run_keys -> 'labels' ? field then
                run.labels := coalesce(run.labels, '{}') || jsonb_build_object(field, value);
            end if;
        end loop;
        filled := array_append(filled, run);
    end loop;
    return filled;
end
$$;
