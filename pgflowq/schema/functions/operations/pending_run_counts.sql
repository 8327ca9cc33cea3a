-- Counts the pending runs by the queue of their first task: those that are `due` to begin, with the time
-- since which the `oldest` has been, and those that are `held` by their order or by a debounce.
create or replace function pgflowq.pending_run_counts()
returns jsonb
language plpgsql as $$
declare
    at constant timestamptz := clock_timestamp();
begin
    return (
        select jsonb_object_agg(queue_name, to_jsonb(counts))
        from (
            select queue_name, count(*) filter (where is_due) as due, count(*) filter (where not is_due) as held,
                min(case when is_due then greatest(
                    k.due_at, (select min(t.due_at) from pgflowq.turns t where t.lane = k.lane and t.due_at <= at)
                ) end) as oldest
            from (
                select queue_name, lane, place, due_at,
                    lane is distinct from lag(lane) over (order by lane, place)
                        and (due_at > at) is not true as is_due
                from pgflowq.keyed_runs where lane is not null
            ) k
            where place > 0 and queue_name is not null
            group by queue_name
        ) counts
    );
end
$$;
