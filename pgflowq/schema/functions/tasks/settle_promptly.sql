-- settle_tasks for a worker, which has other results to record if a lock is not soon given up.
-- The wait is long enough for workers that only take turns at one run.
create or replace function pgflowq.settle_promptly(batch jsonb)
returns table (token bigint, status text, retry_in double precision)
language plpgsql security definer set lock_timeout = '500ms' as $$
begin
    return query select * from pgflowq.settle_tasks(batch);
end
$$;
