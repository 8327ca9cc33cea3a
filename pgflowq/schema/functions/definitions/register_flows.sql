-- Registers flows in one transaction, and returns their version ids in the same order. In `graphs`,
-- a subflow must come before the flows that use it. Limits that the database lacks are added.
-- `aliases` has the former names of each flow, by its name, if the caller has the code.
-- `step_aliases` has the column of that name in the same way.
create or replace function pgflowq.register_flows(
    graphs jsonb, limits jsonb default '[]', aliases jsonb default '{}', step_aliases jsonb default '{}'
)
returns integer[]
language plpgsql security definer as $$
declare
    given jsonb;
    graph_digest text;
    version integer;
    versions integer[] := '{}';
    version_by_name jsonb := '{}';
    digest_by_name jsonb := '{}';
    renamed jsonb;
begin
    for given in select jsonb_array_elements(graphs) loop
        if aliases ? (given ->> 'name') then
            perform pgflowq.share_key_scope(
                given ->> 'name', array(select jsonb_array_elements_text(aliases -> (given ->> 'name')))
            );
        end if;

        -- A change to a subflow is a change to every flow that runs it.
        select encode(sha256(convert_to(
            given::text || coalesce(string_agg(digest_by_name ->> (step ->> 'subflow'), ''), ''),
            'UTF8'
        )), 'hex')
        into graph_digest
        from jsonb_array_elements(given -> 'steps') step;

        -- A version that exists is found without a lock. Otherwise look again under the lock, in
        -- case another session has registered it meanwhile.
        for pass in 1..2 loop
            select version_id into version
            from pgflowq.flow_versions
            where flow_name = given ->> 'name' and digest = graph_digest;
            exit when found;
            -- Creating a queue takes this same lock, so the two cannot deadlock.
            perform pg_advisory_xact_lock(hashtextextended('pgflowq.queues', 0));
        end loop;

        perform pgflowq.ensure_queue(queue, 'flows')
        from (select distinct step ->> 'queue' from jsonb_array_elements(given -> 'steps') step)
            as used (queue)
        where queue is not null;

        version := coalesce(version, pgflowq.create_version(given, graph_digest, version_by_name));
        renamed := step_aliases -> (given ->> 'name');
        if renamed is not null then
            update pgflowq.flow_versions v set step_aliases = v.step_aliases || renamed
            where version_id = version and not v.step_aliases @> renamed;
        end if;
        versions := versions || version;
        version_by_name := version_by_name || jsonb_build_object(given ->> 'name', version);
        digest_by_name := digest_by_name || jsonb_build_object(given ->> 'name', graph_digest);
    end loop;

    -- Rows are inserted in order of name, so that two registrations cannot deadlock.
    insert into pgflowq.limits (limit_name, concurrency, rate_count, rate_seconds, per, burst)
    select limit_name, concurrency, rate_count, rate_seconds, per, burst
    from jsonb_populate_recordset(null::pgflowq.limits, limits) given
    -- Otherwise a conflict would wait for whoever is pausing the limit.
    where not exists (select from pgflowq.limits where limit_name = given.limit_name)
    order by limit_name
    on conflict do nothing;
    return versions;
end
$$;
