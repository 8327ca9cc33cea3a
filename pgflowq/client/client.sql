-- name: register
select pgflowq.register_flows(%s::jsonb, %s::jsonb);

-- name: version
select version_id, registered_at from pgflowq.flow_versions
where version_id = %s and flow_name = %s;

-- name: list_runs
select run_id::text, flow_name from pgflowq.runs
where (%(flow)s::text is null or flow_name = %(flow)s)
    and (%(status)s::text is null or status = %(status)s)
    and (%(workflow)s::text is null or workflow_name = %(workflow)s)
order by runs.run_id desc
limit %(limit)s;
