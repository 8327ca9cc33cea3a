-- Does the next batch of the retention pass, whichever worker calls. Returns how many runs it
-- deleted, and whether the pass goes on. A pass begins a minute after the last one ended, or
-- sooner if the retention is shorter than that.
create or replace function pgflowq.apply_retention(out deleted integer, out goes_on boolean)
language plpgsql security definer as $$
declare
    retention interval := (select retention from pgflowq.settings);
    cutoff timestamptz := now() - retention;
    pass pgflowq.retention_pass;
begin
    deleted := 0;
    goes_on := false;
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
