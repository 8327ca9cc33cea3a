-- Of the versions of these flows, the newest that a serving worker has or, failing that, the newest of all.
create or replace function pgflowq.newest_served_version(flows text[])
returns integer
language plpgsql stable as $$
begin
    return (
        select version_id from pgflowq.flow_versions
        where flow_name = any (flows) and environment is null
        order by
            version_id = any (array(
                select unnest(version_ids) from pgflowq.serving_workers where not pinned_only
            )) desc,
            version_id desc
        limit 1
    );
end
$$;
