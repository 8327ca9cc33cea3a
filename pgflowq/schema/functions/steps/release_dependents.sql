-- What follows from ended steps: the dependents that are now ready, and those that a cascade skips.
create or replace function pgflowq.release_dependents(
    ended pgflowq.ended_step[], out ready pgflowq.step_ref[], out endings pgflowq.step_ending[]
)
language plpgsql as $$
declare
    has_joins boolean;
    has_cascades boolean;
begin
    endings := '{}';
    select bool_or(shared_dependents <> '{}'), bool_or(cascades),
        array(
            select (run_id, unnest(sole_dependents))::pgflowq.step_ref
            from unnest(ended) where status <> 'failed' and not cascades
        )
    into has_joins, has_cascades, ready
    from unnest(ended);

    if has_joins or has_cascades then
        perform pgflowq.store_steps(array(
            select distinct (run_id, dependent)::pgflowq.step_ref
            from unnest(ended),
                unnest(shared_dependents || case when cascades then sole_dependents end) dependent
        ));
    end if;

    if has_joins then
        with counted as (
            update pgflowq.run_steps s
            set remaining_deps = s.remaining_deps - edge.resolved
            from (
                select run_id, dependent, count(*) as resolved
                from unnest(ended), unnest(shared_dependents) dependent
                where status <> 'failed' and not cascades
                group by run_id, dependent
            ) edge
            where s.run_id = any (array[edge.run_id]) and s.step_id = edge.dependent
                and s.status = 'created'
            returning s.run_id, s.step_id, s.remaining_deps
        )
        select ready || array_agg((run_id, step_id)::pgflowq.step_ref) into ready
        from counted where remaining_deps = 0;
    end if;

    if has_cascades then
        endings := array(
            select pgflowq.ending_by_mode(e.run_id, dependent, 'skip-cascade', case
                when (select step_name from pgflowq.steps where step_id = dependent)
                    <> all ((select selected_steps from pgflowq.runs where run_id = e.run_id)::text[])
                then 'not_selected'
                else 'dependency_skipped'
            end, null)
            from unnest(ended) e, unnest(e.sole_dependents || e.shared_dependents) dependent
            where e.cascades
        );
    end if;
end
$$;
