-- Cancels what the tasks of these steps wait for. Returns their child runs, for the caller to stop.
create or replace function pgflowq.cancel_checkpoints(steps pgflowq.step_ref[], out children pgflowq.run_stop[])
language plpgsql as $$
begin
    with cancelled as (
        update pgflowq.checkpoints c set status = 'cancelled', finished_at = clock_timestamp()
        from (select run_id, array_agg(step_id) as step_ids from unnest(steps) group by run_id) s
        where c.run_id = any (array[s.run_id]) and c.kind <> 'value' and c.status = 'started'
            and array_position(s.step_ids, c.step_id) is not null
        returning c.child_run_ids
    )
    select array_agg((child, 'cancelled', null, null, null)::pgflowq.run_stop) into children
    from cancelled, unnest(child_run_ids) child;
end
$$;
