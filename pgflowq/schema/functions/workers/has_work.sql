-- Whether any task that a worker could run is due or running.
create or replace function pgflowq.has_work(
    queues text[], steps jsonb, own_commit text, pinned_only boolean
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
            )
            $running$,
            pgflowq.queue_table(queue)
        ) into is_running using steps;
        if is_running or exists (
            select from pgflowq.servable_lanes(
                (pgflowq.read_lanes(queue, '', null)).heads, steps, own_commit, pinned_only
            )
            where due_at <= clock_timestamp()
        ) then
            return true;
        end if;
    end loop;
    return false;
end
$$;
