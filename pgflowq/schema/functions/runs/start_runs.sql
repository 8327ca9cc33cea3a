-- Starts runs. Each is an object with fields of pgflowq.new_run, and `shared` holds the fields
-- that they have in common. All runs name the same fields, and share their version and their
-- selected steps. The caller chooses the ids, so repeating a call starts nothing twice.
-- With an idempotency key, it returns the id of the run that has the key.
create or replace function pgflowq.start_runs(runs jsonb, shared jsonb)
returns uuid
language plpgsql security definer as $$
declare
    template pgflowq.new_run;
    ready pgflowq.step_ref[];
    keyed_run uuid;
begin
    template := jsonb_populate_record(null::pgflowq.new_run, shared);
    if shared ? 'start_delay' then
        template.not_before := clock_timestamp() + (shared -> 'start_delay')::float8 * interval '1s';
    end if;
    -- A start can wait for its key's holder after it has sent, so its commit may be a long way off.
    if template.idempotency_key is not null and current_setting('pgflowq.autocommit', true) = 'on' then
        perform set_config('pgflowq.autocommit', 'off', true);
    end if;
    ready := pgflowq.insert_runs(array(select r from jsonb_populate_recordset(template, runs) r));
    if cardinality(ready) > 0 then
        perform pgflowq.advance_runs(are_new => true, ready => ready);
    end if;
    if template.idempotency_key is null then
        return null;
    end if;

    -- The lookup names nothing but the key's index, so that no plan can walk the flow's runs.
    select run_id into keyed_run
    from pgflowq.runs
    where idempotency_key = template.idempotency_key and flow_name collate "C" = (
        select flow_name from pgflowq.flow_versions where version_id = template.version_id
    );
    -- The key's holder may have been pruned since it turned us away.
    return coalesce(keyed_run, pgflowq.start_runs(runs, shared));
end
$$;
