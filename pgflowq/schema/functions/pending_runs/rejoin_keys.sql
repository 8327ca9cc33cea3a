-- Gives runs that are being retried their keys again. Returns those that are now pending, at the back of
-- their lanes, and refuses those whose unique keys other runs have. None is debounced a second time.
create or replace function pgflowq.rejoin_keys(run_ids uuid[], out pending uuid[], out refusals pgflowq.refusal[])
language plpgsql as $$
declare
    entries pgflowq.keyed_runs[];
    holders uuid[];
    former pgflowq.keyed_runs[];
begin
    -- A run whose failure handler has yet to end is still at the front of its lane.
    with gone as (delete from pgflowq.keyed_runs k where run_id = any (run_ids) returning k)
    select array_agg(k) into former from gone;

    for entries in
        select array_agg(entry)
        from (select * from pgflowq.runs where run_id = any (run_ids) order by run_id) r,
            lateral (
                select run_keys from (select run_keys from pgflowq.steps where version_id = r.version_id limit 1) d
                where run_keys ?| '{ordered_by, unique_by}' offset 0
            ) step,
            pgflowq.entry_for(
                jsonb_populate_record(null::pgflowq.new_run, jsonb_build_object(
                    'run_id', r.run_id, 'environment', r.environment, 'input', r.input, 'labels', r.labels,
                    'key_fields', r.key_fields
                )),
                step.run_keys - '{debounce, debounce_by}'::text[], pgflowq.key_scope_of(r.flow_name)
            ) entry
        group by entry.unique_key is null
    loop
        holders := pgflowq.enter_runs(entries);
        select pending || array_agg(run_id) filter (where holder = run_id and lane is not null),
            refusals || array_agg((
                run_id, format('Run %s has the same unique_by key as run %s, and has not finished.', holder, run_id),
                'Retry when it has, or cancel it.'
            )::pgflowq.refusal) filter (where holder <> run_id)
        into pending, refusals
        from (select *, holders[ordinality] as holder from unnest(entries) with ordinality) entered;
    end loop;

    if former is not null then
        insert into pgflowq.keyed_runs
        select * from unnest(former) where run_id in (select run_id from unnest(refusals));
        perform pgflowq.add_run_turns(former);
    end if;
end
$$;
