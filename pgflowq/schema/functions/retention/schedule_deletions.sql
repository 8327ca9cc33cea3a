-- Lists runs that have just completed, and have a retention of their own, for prune_due_runs.
--
-- Even a retention of zero leaves a run for a few seconds. A caller who is waiting can then read
-- its result, and one who repeats a start whose answer was lost finds that it has started.
create or replace function pgflowq.schedule_deletions(run_ids uuid[])
returns void
language plpgsql as $$
begin
    -- A hundred ids fit in a row without TOAST.
    insert into pgflowq.pending_deletions (due_at, run_ids)
    select clock_timestamp() + greatest(r.retention, '3s'), array_agg(c.run_id)
    from unnest(run_ids) with ordinality c (run_id, position),
        lateral (select retention from pgflowq.runs where run_id = c.run_id offset 0) r
    group by r.retention, c.position / 100;
end
$$;
