-- The row of keyed_runs that a run of an ordered, unique or debounced flow would have if it started now.
create or replace function pgflowq.entry_for(
    run_id uuid, key_fields jsonb, not_before timestamptz, step pgflowq.steps, out entry pgflowq.keyed_runs
)
language plpgsql as $$
declare
    rules constant jsonb := step.run_keys;
begin
    entry.run_id := run_id;
    entry.place := nextval('pgflowq.places');
    entry.queue_name := rules ->> 'queue';
    entry.begins_alone := false;
    if rules ? 'unique_by' then
        entry.unique_key := step.flow_name || ':' || pgflowq.key_of(rules -> 'unique_by', key_fields);
    elsif rules ? 'debounce' then
        -- Another version may need another input, so it gets a run of its own.
        entry.unique_key := step.version_id || ':' || pgflowq.key_of(rules -> 'debounce_by', key_fields);
        entry.due_at := greatest(
            clock_timestamp() + (rules -> 'debounce')::float8 * interval '1s', not_before
        );
        entry.lane := '~' || run_id || E'\truns';
    end if;
    if rules ? 'debounce_max' then
        entry.deadline := greatest(
            clock_timestamp() + (rules -> 'debounce_max')::float8 * interval '1s', not_before
        );
        entry.due_at := least(entry.due_at, entry.deadline);
    end if;
    if rules ? 'ordered_by' then
        entry.lane := '~' || step.flow_name || ':'
            || to_json(pgflowq.key_of(rules -> 'ordered_by', key_fields)) || E'\truns';
    end if;
end
$$;
