-- Starts steps whose dependencies are resolved, and returns the endings of those that need no
-- handler: not selected, their condition unmet, an empty map, a wait whose signal has come.
-- Also returns the first steps of the subflows that it has created.
create or replace function pgflowq.start_steps(
    ready pgflowq.step_ref[], out endings pgflowq.step_ending[], out subflow_steps pgflowq.step_ref[]
)
language plpgsql as $$
#variable_conflict use_variable
declare
    tasks pgflowq.new_task[];
    maps pgflowq.step_ref[];
    waits pgflowq.step_ref[];
begin
    with screened as materialized (
        select r.run_id, r.step_id, d.kind,
            case
                when d.kind <> 'failure' and d.step_name <> all (run.selected_steps) then
                    pgflowq.ending_by_mode(r.run_id, r.step_id, 'skip', 'not_selected', null)
                when (d.conditional).step_id is not null
                    and not pgflowq.condition_holds(r.run_id, d.conditional) then
                    pgflowq.ending_by_mode(
                        r.run_id, r.step_id, d.when_unmet, 'condition_unmet',
                        case d.when_unmet when 'fail' then 'its condition was not met' end
                    )
            end as ending
        from unnest(ready) r,
            lateral (
                select kind, step_name, when_unmet,
                    case when coalesce(if_pattern, if_not_pattern) is not null then d end
                        as conditional
                from pgflowq.steps d where step_id = r.step_id offset 0
            ) d,
            lateral (select selected_steps from pgflowq.runs where run_id = r.run_id offset 0) run
    ),
    started as (
        update pgflowq.step_states s
        set status = 'started', remaining_deps = 0,
            started_at = clock_timestamp(), started_event = nextval('pgflowq.event_ids')
        from screened r
        where s.run_id = any (array[r.run_id]) and s.step_id = r.step_id
            and s.status = 'created' and (r.ending).status is null
        returning s.run_id, s.step_id, r.kind
    )
    select array(select ending from screened where (ending).status is not null),
        array_agg((run_id, step_id, 0, null, null)::pgflowq.new_task)
            filter (where kind in ('single', 'failure')),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where kind = 'map'),
        array_agg((run_id, step_id)::pgflowq.step_ref) filter (where kind = 'wait')
    into endings, tasks, maps, waits
    from started;

    if waits is not null then
        endings := endings || pgflowq.start_waits(waits);
    end if;
    if maps is not null then
        select tasks || split.tasks, endings || split.endings into tasks, endings
        from pgflowq.split_maps(maps) split;
    end if;
    if tasks is not null then
        subflow_steps := pgflowq.create_tasks(tasks);
    end if;
end
$$;
