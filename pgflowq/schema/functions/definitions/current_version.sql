-- Returns the version of a flow to start for a caller that has no Python code, such as start_flow.
create or replace function pgflowq.current_version(flow text)
returns integer
language plpgsql stable security definer as $$
declare
    version constant integer := pgflowq.newest_served_version(array[flow]);
begin
    if version is null then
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
