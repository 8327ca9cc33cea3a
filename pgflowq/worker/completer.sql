-- name: settle
select * from pgflowq.settle_promptly(%s::jsonb);

-- name: locked_runs
select unnest(pgflowq.busy_runs(%s::uuid[]))::text;
