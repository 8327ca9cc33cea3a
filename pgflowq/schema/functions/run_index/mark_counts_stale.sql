-- Has the minutes of these runs counted again, because the runs were deleted or have appeared late.
create or replace function pgflowq.mark_counts_stale(run_ids uuid[])
returns void
language plpgsql as $$
begin
    insert into pgflowq.stale_run_counts
    select distinct pgflowq.minute_of_run(run_id) from unnest(run_ids) run_id;
end
$$;
