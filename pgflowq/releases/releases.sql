-- name: cut
select * from pgflowq.cut_release(%s, %s, %s, %s::integer[]);

-- name: releases
select r.release_id, r.git_commit, r.git_branch, r.environment, r.step_count, r.cut_at,
    (
        select jsonb_object_agg(flow_name, version_id) from pgflowq.release_flows
        where release_id = r.release_id
    ),
    (select count(*) from pgflowq.serving_workers where git_commit = r.git_commit)
from pgflowq.releases r
where (%(id)s::bigint is null or r.release_id = %(id)s::bigint)
    and (%(commit)s::text is null or r.git_commit = %(commit)s)
    and coalesce(r.environment = %(environment)s, true)
    and (%(flow)s::text is null or exists (
        select from pgflowq.release_flows where release_id = r.release_id and flow_name = %(flow)s
    ))
order by r.release_id desc
limit %(limit)s;

-- name: graphs
select v.graph from pgflowq.release_flows f join pgflowq.flow_versions v using (version_id)
where f.release_id = %s
order by f.flow_name;

-- name: awaited
select release_id, pinned_commit from pgflowq.runs
where run_id = %s and pgflowq.awaited_commit(run_id) is not null;
