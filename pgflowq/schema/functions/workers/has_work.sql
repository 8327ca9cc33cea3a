-- Whether any task that a worker could run is due or running, or a pending run is due to begin.
-- A task that only a limit holds back counts as due.
create or replace function pgflowq.has_work(
    queues text[], steps jsonb, own_commit text, pinned_only boolean, own_environment text
)
returns boolean
language plpgsql security definer as $$
declare
    queue text;
    is_running boolean;
begin
    foreach queue in array queues loop
        execute format(
            $running$
            select exists (
                select from %s where headers -> 'leased' is not null and $1 ? (message ->> 'step_id')
                    and (pgflowq.attribute_of_lane(headers ->> 'lane', 'environment') <> $2) is not true
            )
            $running$,
            pgflowq.queue_table(queue)
        ) into is_running using steps, own_environment;
        if is_running or exists (
            select from pgflowq.servable_lanes(
                array(
                    select (lane, due_at, null)::pgflowq.lane_head from pgflowq.waiting_lanes(queue)
                    union
                    select (split_part(lane, E'\t', -1), now(), null)::pgflowq.lane_head from pgflowq.turns
                    where held_by is not null and queue_name = queue
                        and not (select paused from pgflowq.queues where queue_name = queue)
                ),
                steps, own_commit, pinned_only, own_environment
            )
            where due_at <= clock_timestamp()
        ) then
            return true;
        end if;
    end loop;
    return exists (
        select from pgflowq.turns where queue_name = '' and line = 'runs' and due_at <= clock_timestamp()
    );
end
$$;
