-- Deletes the next batch of what is older than the retention. Returns how many runs it deleted, and
-- whether more batches follow. The position is kept in `retention_pass`, so any worker can
-- continue. A new pass begins a minute after the last one ended, or sooner if the retention is
-- shorter.
create or replace function pgflowq.apply_retention(out deleted integer, out goes_on boolean)
language plpgsql security definer as $$
declare
    retention interval := (select retention from pgflowq.settings);
    cutoff timestamptz := now() - retention;
    pass pgflowq.retention_pass;
begin
    deleted := 0;
    goes_on := false;
    -- A locked row means that another worker is deleting a batch, so this one has nothing to do.
    select * into pass from pgflowq.retention_pass
    where rested_since <= now() - least(retention, '1 minute')
    for update skip locked;
    if not found then
        return;
    end if;

    if cutoff is null then
        pass.reached := null;
    else
        select p.reached, p.deleted into pass.reached, deleted
        from pgflowq.prune_runs(cutoff, pass.reached) p;
    end if;
    if pass.reached is not null then
        goes_on := true;
    else
        select set_aside + workers + limit_slots > 0 into goes_on
        from pgflowq.prune_leftovers(cutoff);
    end if;
    update pgflowq.retention_pass
    set reached = pass.reached, rested_since = case when goes_on then '-infinity' else now() end;
end
$$;
