-- Records an app's flow versions as the release of a commit, unless that release exists already.
-- Several apps may share a repository, so an existing release of the same commit counts only if it
-- includes one of these flows.
create or replace function pgflowq.cut_release(
    commit_id text, branch text, for_environment text, version_ids integer[],
    out release bigint, out is_new boolean
)
language plpgsql security definer as $$
begin
    -- Without the lock, two callers could both find no release and both create one.
    perform pg_advisory_xact_lock(hashtextextended('pgflowq.releases', 0));
    select r.release_id into release
    from pgflowq.releases r join pgflowq.release_flows f using (release_id)
    where r.git_commit = commit_id and r.environment is not distinct from for_environment
        and f.flow_name in (
            select flow_name from pgflowq.flow_versions where version_id = any (version_ids)
        );
    is_new := not found;
    if is_new then
        insert into pgflowq.releases (git_commit, git_branch, environment, step_count)
        select commit_id, branch, for_environment, count(*)
        from pgflowq.steps where version_id = any (version_ids)
        returning release_id into release;

        insert into pgflowq.release_flows
        select release, flow_name, version_id
        from pgflowq.flow_versions where version_id = any (version_ids);
        perform pgflowq.record_release_workers(commit_id);
    end if;
end
$$;
