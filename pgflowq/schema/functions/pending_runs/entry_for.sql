-- The row of keyed_runs that a run of an ordered, unique or debounced flow would have if it started now.
-- `rules` are the flow's `run_keys`.
--
-- A key begins with its scope and environment, and includes the names of its fields. So customer 7 is not
-- taken for order 7 after a deploy has changed the fields.
create or replace function pgflowq.entry_for(
    run pgflowq.new_run, rules jsonb, scope pgflowq.key_scope, out entry pgflowq.keyed_runs
)
language plpgsql as $$
declare
    prefix constant text := scope.name || coalesce('@' || run.environment, '') || ':';
    unique_by constant jsonb := coalesce(rules -> 'unique_by', rules -> 'debounce_by');
    key text;
    other pgflowq.flow_orderings;
    other_fields jsonb;
begin
    entry.run_id := run.run_id;
    entry.place := nextval('pgflowq.places');
    entry.queue_name := rules ->> 'queue';
    entry.begins_alone := false;
    -- As in a unique index, a run that lacks a field is equal to no other.
    if unique_by is not null and run.key_fields ?& array(select jsonb_array_elements_text(unique_by)) then
        entry.unique_key := prefix || case when rules ? 'debounce' then 'debounce' else 'unique' end
            || unique_by::text || pgflowq.key_of(unique_by, run.key_fields);
    end if;
    if rules ? 'debounce' then
        entry.deadline := clock_timestamp() + (rules -> 'debounce_max')::float8 * interval '1s';
        entry.due_at := greatest(
            least(clock_timestamp() + (rules -> 'debounce')::float8 * interval '1s', entry.deadline), run.not_before
        );
        entry.lane := '~' || run.run_id || E'\truns';
    end if;
    if not rules ? 'ordered_by' then
        return;
    end if;

    key := pgflowq.key_of(rules -> 'ordered_by', run.key_fields);
    entry.lane := pgflowq.ordered_lane(prefix, rules -> 'ordered_by', key);
    foreach other in array scope.orderings loop
        continue when other.ordered_by = rules -> 'ordered_by';
        other_fields := ((pgflowq.with_key_fields(
            array[run], jsonb_build_object('fields', other.ordered_by, 'defaults', other.defaults)
        ))[1]).key_fields;
        entry.other_lanes := entry.other_lanes || pgflowq.ordered_lane(prefix, other.ordered_by, case
            when other_fields ?& array(select jsonb_array_elements_text(other.ordered_by))
            then pgflowq.key_of(other.ordered_by, other_fields)
            -- The fields have most likely been renamed.
            else key
        end);
    end loop;
end
$$;
