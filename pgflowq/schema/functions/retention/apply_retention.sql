-- Deletes the next batch of what has been kept for long enough. Returns how many runs it deleted,
-- and whether more batches follow. Its place is kept in `retention_pass`, so any worker can go on.
--
-- Runs with a retention of their own are deleted as they fall due. For the rest, a pass goes through
-- the runs that are older than the database's retention, once a minute or ten times in a retention.
--
-- Only a pass's first batch reads the indexes from their start. While a snapshot is held, that steps
-- over every row deleted since, and deleting frees no space. So the longer that batch takes, the
-- longer the rest before the next pass.
create or replace function pgflowq.apply_retention(out deleted integer, out goes_on boolean)
language plpgsql security definer as $$
declare
    retention interval := (select retention from pgflowq.settings);
    cutoff timestamptz := now() - retention;
    began_at timestamptz := clock_timestamp();
    pass record;
    is_first_batch boolean;
    batch record;
begin
    -- A locked row means that another worker is deleting a batch, so this one has nothing to do.
    select p.*, is_due into pass
    from pgflowq.retention_pass p, lateral (
        select p.rested_since <= now() - greatest(
            least(retention / 10, '1 minute'), least(20 * p.first_batch_took, '1 hour')
        )
    ) d (is_due)
    where is_due or exists (
        select from pgflowq.pending_deletions
        where due_at >= p.deletions_reached and due_at <= now() offset 0
    )
    for update of p skip locked;
    if not found then
        select 0, false into deleted, goes_on;
        return;
    end if;

    is_first_batch := pass.is_due and pass.reached is null;
    -- A run that completed in a long transaction may have been listed behind the place reached.
    select * into pass.deletions_reached, deleted, goes_on from pgflowq.prune_due_runs(
        case when is_first_batch then '-infinity' else pass.deletions_reached end
    );

    if pass.is_due then
        if cutoff is null then
            pass.reached := null;
        else
            batch := pgflowq.prune_runs(cutoff, pass.reached, honors_own_retention => true);
            pass.reached := batch.reached;
            deleted := deleted + batch.deleted;
        end if;
        pass.rested_since := '-infinity';
        if pass.reached is null then
            batch := pgflowq.prune_leftovers(cutoff);
            if batch.set_aside + batch.workers + batch.limit_slots = 0 then
                pass.rested_since := now();
            end if;
        end if;
        goes_on := goes_on or pass.rested_since = '-infinity';
    end if;

    update pgflowq.retention_pass
    set reached = pass.reached, rested_since = pass.rested_since,
        deletions_reached = pass.deletions_reached,
        first_batch_took = case
            when is_first_batch then clock_timestamp() - began_at else first_batch_took
        end;
end
$$;
