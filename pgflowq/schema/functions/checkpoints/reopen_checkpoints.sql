-- Has the next pass of each checkpoint's task start it again.
create or replace function pgflowq.reopen_checkpoints(reopened pgflowq.checkpoints[])
returns void
language plpgsql as $$
begin
    update pgflowq.checkpoints c set status = 'cancelled'
    from unnest(reopened) r
    where c.run_id = any (array[r.run_id]) and c.step_id = r.step_id and c.task_index = r.task_index
        and c.name = r.name;
end
$$;
