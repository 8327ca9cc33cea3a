-- A run's key fields, as the version of the step `limiting` names them. A run stores only those of its own.
create or replace function pgflowq.fields_under(limiting pgflowq.steps, run uuid)
returns jsonb
language plpgsql stable as $$
declare
    stored pgflowq.new_run;
begin
    select version_id, key_fields into stored.version_id, stored.key_fields from pgflowq.runs where run_id = run;
    if stored.version_id = limiting.version_id then
        return stored.key_fields;
    end if;
    select input, labels into stored.input, stored.labels from pgflowq.runs where run_id = run;
    return (pgflowq.with_key_fields(array[stored], limiting.run_keys))[1].key_fields;
end
$$;
