-- Starts runs. Each is an object with fields of pgflowq.new_run, and `shared` holds the fields
-- that they have in common. All runs name the same fields, and share their version and their
-- selected steps. The caller chooses the ids, so repeating a call starts nothing twice.
--
-- If a key may have answered a start with an earlier run, it returns the run for each, in order.
-- Otherwise it returns null.
create or replace function pgflowq.start_runs_returning_ids(runs jsonb, shared jsonb)
returns uuid[]
language plpgsql security definer as $$
declare
    template pgflowq.new_run;
    starts pgflowq.new_run[];
    step pgflowq.steps;
    ready pgflowq.step_ref[];
    run_ids uuid[];
    may_be_answered boolean;
begin
    template := jsonb_populate_record(null::pgflowq.new_run, shared);
    if shared ? 'start_delay' then
        template.not_before := clock_timestamp() + (shared -> 'start_delay')::float8 * interval '1s';
    end if;
    if shared ? 'expires_in' then
        template.expires_at := clock_timestamp() + (shared -> 'expires_in')::float8 * interval '1s';
    end if;
    if template.labels is not null then
        template.labels := pgflowq.checked_labels(template.labels);
    end if;
    starts := array(select r from jsonb_populate_recordset(template, runs) r);
    select * into step from pgflowq.steps where version_id = template.version_id limit 1;
    if not found then
        raise exception 'Flow version % is not visible to this transaction.', template.version_id
            using errcode = 'PQ001', hint =
                'It was registered after the snapshot was taken. Run the transaction again.';
    end if;
    if step.run_keys is not null or template.labels is not null then
        starts := pgflowq.with_checked_keys(starts, step.run_keys);
    end if;

    may_be_answered := template.idempotency_key is not null or runs -> 0 ? 'idempotency_key'
        or step.run_keys ?| '{unique_by, debounce}';
    if may_be_answered or step.run_keys ? 'ordered_by' then
        select * into run_ids, ready from pgflowq.start_unless_answered(starts, step);
    else
        ready := pgflowq.insert_runs(starts, step);
    end if;
    if cardinality(ready) > 0 then
        perform pgflowq.advance_runs(are_new => true, ready => ready);
    end if;
    return case when may_be_answered then run_ids end;
end
$$;
