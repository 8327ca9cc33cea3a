-- Stores a flow's graph as a new version, with one row of `steps` for each step, and returns its
-- id. Each step also lists its dependents, so that finishing a step needs no search of the graph.
create or replace function pgflowq.create_version(graph jsonb, digest text, subflow_versions jsonb)
returns integer
language plpgsql as $$
declare
    step_count integer := jsonb_array_length(graph -> 'steps');
    step_limit integer := (select max_steps from pgflowq.settings);
    version integer;
    step_ids jsonb;
begin
    if step_count > step_limit then
        raise exception 'Flow "%" has % steps, and the limit (max_steps) is %.',
            graph ->> 'name', step_count, step_limit
            using errcode = 'PQ001', hint = 'Use a map or subflows, or raise the limit.';
    end if;

    insert into pgflowq.flow_versions (flow_name, digest, graph)
    values (graph ->> 'name', digest, graph)
    returning version_id into version;

    -- Steps refer to each other by id, so all the ids are drawn before any row is written.
    select jsonb_object_agg(step ->> 'name', nextval('pgflowq.steps_step_id_seq')) into step_ids
    from jsonb_array_elements(graph -> 'steps') step;

    -- `materialized` parses the JSON once, though it is read again for each step's dependents.
    with spec as materialized (
        select * from rows from (jsonb_to_recordset(graph -> 'steps') as (
            name text, kind text, depends_on text[], source text, subflow text, queue text,
            max_attempts integer, backoff text, base_delay float8, max_delay float8,
            timeout float8, start_delay float8, if_ jsonb, if_not jsonb, when_unmet text,
            when_exhausted text, when_item_exhausted text, interruptible boolean, "limit" text,
            lane_keys jsonb, batch integer
        )) with ordinality
    )
    insert into pgflowq.steps (
        step_id, version_id, flow_name, step_name, position, kind, depends_on, sole_dependents,
        shared_dependents, source_step_id, feeds_map, child_version_id, queue_name, max_attempts, backoff,
        base_delay, max_delay, timeout, start_delay, if_pattern, if_not_pattern, when_unmet, when_exhausted,
        skips_failed_items, interruptible, limit_name, retention, run_keys, lane_keys, batch_size,
        is_lone_task
    )
    select (step_ids -> s.name)::integer, version, graph ->> 'name', s.name, s.ordinality, s.kind,
        array(select (step_ids -> dependency)::integer from unnest(s.depends_on) dependency),
        coalesce(dependents.sole, '{}'), coalesce(dependents.shared, '{}'),
        (step_ids -> s.source)::integer, coalesce(dependents.has_map, false),
        (subflow_versions -> s.subflow)::integer, s.queue,
        s.max_attempts, s.backoff, s.base_delay, s.max_delay, s.timeout, s.start_delay,
        s.if_, s.if_not, s.when_unmet, s.when_exhausted, s.when_item_exhausted = 'skip',
        s.interruptible, s."limit", make_interval(secs => (graph -> 'retention')::float8),
        graph -> 'keys', s.lane_keys, s.batch,
        -- Whether the flow is one plain task, whose runs start and end by a shorter path.
        step_count = 1 and s.kind = 'single' and s.queue is not null
            and num_nonnulls(s.if_, s.if_not, s.start_delay) = 0
    -- A dependent with no other dependency (`sole`) is ready as soon as this step ends. One with
    -- several (`shared`) has to count them down.
    from spec s, lateral (
        select
            array_agg((step_ids -> d.name)::integer) filter (where cardinality(d.depends_on) = 1),
            array_agg((step_ids -> d.name)::integer) filter (where cardinality(d.depends_on) > 1),
            bool_or(d.kind = 'map' and d.source = s.name)
        from spec d
        where s.name = any (d.depends_on) and d.kind <> 'failure'
    ) as dependents (sole, shared, has_map);

    -- A step with one plain limit has only its name, as in earlier versions.
    insert into pgflowq.step_limits
    select (step_ids -> (step ->> 'name'))::integer, ordinality, charge ->> 'name', charge ? 'per',
        case when not charge ? 'cost_field' then coalesce((charge -> 'cost')::float8, 1) end,
        charge ->> 'cost_field'
    from jsonb_array_elements(graph -> 'steps') step, jsonb_array_elements(coalesce(
        step -> 'limits', jsonb_build_array(jsonb_build_object('name', step -> 'limit'))
    )) with ordinality as charges (charge)
    where step ->> 'limit' is not null;

    insert into pgflowq.flow_orderings
    select graph ->> 'name', graph #> '{keys, ordered_by}', graph #> '{keys, defaults}'
    where graph -> 'keys' ? 'ordered_by'
    on conflict (flow_name, ordered_by) do update set defaults = excluded.defaults;

    update pgflowq.queues set has_turns = true
    where not has_turns and queue_name = any ((graph -> 'keys' ->> 'queue') || array(
        select queue_name from pgflowq.steps where version_id = version and lane_keys is not null
    ));
    update pgflowq.flow_versions set (first_steps, branch_ends) = (
        select array_agg(step_id order by position) filter (where depends_on = '{}'),
            count(*) filter (where sole_dependents = '{}')
        from pgflowq.steps where version_id = version and kind <> 'failure'
    )
    where version_id = version;

    perform pgflowq.notify_at_commit('pgflowq_versions');
    return version;
end
$$;
