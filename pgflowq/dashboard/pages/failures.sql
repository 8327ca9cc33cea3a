-- name: groups
-- Runs with the very same error are added up first, which spares most of the regular expressions.
select {error_group} as error_group, sum(runs) as runs, sum(outermost) as outermost,
    array_agg(distinct flow_name) as flows, min(first_at) as first_at, max(last_at) as last_at,
    left(min(error), 300) as example, count(*) over () as all_groups
from (
    select left(error, 1000) as error, flow_name, count(*) as runs,
        count(*) filter (where root_run_id is null) as outermost,
        min(finished_at) as first_at, max(finished_at) as last_at
    from matching_runs
    group by 1, 2
) alike
group by 1
order by 2 desc, 1
limit %(most)s;
