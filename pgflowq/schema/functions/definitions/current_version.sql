-- Returns the version of a flow to start for a caller that has no Python code, such as start_flow.
-- That is the newest version that a serving worker has or, failing that, the newest of all.
create or replace function pgflowq.current_version(flow text)
returns integer
language plpgsql stable security definer as $$
declare
    version integer;
begin
    select v.version_id into version
    from pgflowq.flow_versions v
    where v.flow_name = flow and v.environment is null
    order by
        v.version_id = any (array(
            select unnest(version_ids) from pgflowq.serving_workers where not pinned_only
        )) desc,
        v.version_id desc
    limit 1;
    if not found then
        raise exception 'No flow named "%" is registered.', flow
            using errcode = 'PQ001', hint = format(
                'A worker registers its flows when it starts. Known: %s.',
                coalesce(
                    (select string_agg(distinct flow_name, ', ') from pgflowq.flow_versions), 'none'
                )
            );
    end if;
    return version;
end
$$;
