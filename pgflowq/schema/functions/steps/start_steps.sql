-- Starts steps whose dependencies are resolved, and returns the endings of those that need no
-- handler: not selected, their condition unmet, an empty map, a wait whose signal has come.
-- Also returns the first steps of the subflows that it has created.
create or replace function pgflowq.start_steps(
    ready pgflowq.step_ref[], out endings pgflowq.step_ending[], out subflow_steps pgflowq.step_ref[]
)
language plpgsql as $$
declare
    batch record;
    message_ids bigint[];
    tasks pgflowq.new_task[];
    maps pgflowq.step_ref[];
    waits pgflowq.step_ref[];
    split record;
begin
    endings := '{}';
    for batch in
        with screened as materialized (
            select r.run_id, r.step_id, d.kind,
                -- A plain step's task is embedded in it, if it is due at once.
                case when d.kind = 'single' and d.start_delay is null
                    and (run.not_before > clock_timestamp()) is not true then d.queue_name
                end as embedded_in_queue,
                pgflowq.lane_with_keys(
                    pgflowq.task_lane(run.priority, r.step_id, null, run.pinned_commit, run.environment),
                    d.lane_keys, run.key_fields
                ) as lane,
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
                    select kind, step_name, when_unmet, queue_name, start_delay, lane_keys,
                        case when coalesce(if_pattern, if_not_pattern) is not null then d end
                            as conditional
                    from pgflowq.steps d where step_id = r.step_id offset 0
                ) d,
                lateral (select * from pgflowq.runs where run_id = r.run_id offset 0) run
            where not exists (
                select from pgflowq.run_steps
                where run_id = r.run_id and step_id = r.step_id and status <> 'created' offset 0
            )
        )
        select (ending).status is not null as ends_now, kind, embedded_in_queue,
            array_agg((run_id, step_id)::pgflowq.step_ref) as steps, array_agg(ending) as endings,
            array_agg(pgflowq.task_body(run_id, step_id, 0)) as bodies, array_agg(lane) as lanes
        from screened
        group by 1, 2, 3
    loop
        if batch.ends_now then
            perform pgflowq.store_steps(batch.steps);
            endings := endings || batch.endings;
            continue;
        end if;

        message_ids := null;
        if batch.embedded_in_queue is not null then
            message_ids := pgflowq.send_messages(
                batch.embedded_in_queue, batch.bodies, batch.lanes, null
            );
        elsif batch.kind = 'map' then
            maps := batch.steps;
        elsif batch.kind = 'wait' then
            waits := batch.steps;
        else
            tasks := tasks || array(
                select (run_id, step_id, 0, null, null)::pgflowq.new_task from unnest(batch.steps)
            );
        end if;
        insert into pgflowq.run_steps
            (run_id, step_id, status, remaining_deps, started_at, started_event, message_id)
        select s.run_id, s.step_id, 'started', 0, clock_timestamp(), nextval('pgflowq.event_ids'),
            message_ids[s.ordinality]
        from unnest(batch.steps) with ordinality s
        on conflict on constraint run_steps_pkey do update
        set (status, remaining_deps, started_at, started_event, message_id)
            = ('started', 0, excluded.started_at, excluded.started_event, excluded.message_id);
    end loop;

    if waits is not null then
        endings := endings || pgflowq.start_waits(waits);
    end if;
    if maps is not null then
        split := pgflowq.split_maps(maps);
        tasks := tasks || split.tasks;
        endings := endings || split.endings;
    end if;
    if tasks is not null then
        subflow_steps := pgflowq.create_tasks(tasks);
    end if;
end
$$;
