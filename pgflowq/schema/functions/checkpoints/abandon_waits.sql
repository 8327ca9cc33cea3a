-- Cancels what those of the reported tasks that have ended were still waiting for, as when one call in a
-- `gather` has raised. Its child runs would otherwise outlive a run that can no longer be cancelled.
create or replace function pgflowq.abandon_waits(reports pgflowq.report[])
returns void
language plpgsql as $$
declare
    children pgflowq.run_stop[];
begin
    -- Most runs have no wait, and pay one probe for each batch.
    if not exists (
        select from (select distinct run_id from unnest(reports) where outcome <> 'waiting') r
        where exists (select from pgflowq.checkpoints where run_id = r.run_id and kind <> 'value' offset 0)
    ) then
        return;
    end if;

    with cancelled as (
        update pgflowq.checkpoints c set status = 'cancelled', finished_at = clock_timestamp()
        from (
            select run_id, step_id, task_index from unnest(reports) r
            where not exists (
                select from pgflowq.run_tasks
                where run_id = r.run_id and step_id = r.step_id and task_index = r.task_index
                    and finished_at is null
                offset 0
            )
            offset 0
        ) ended
        where c.run_id = any (array[ended.run_id]) and c.step_id = ended.step_id
            and c.task_index = ended.task_index and c.status = 'started'
        returning c.child_run_ids
    )
    select array_agg((child, 'cancelled', null, null, null)::pgflowq.run_stop) into children
    from cancelled, unnest(child_run_ids) child;
    if children is not null then
        perform pgflowq.stop_runs(children);
    end if;
end
$$;
