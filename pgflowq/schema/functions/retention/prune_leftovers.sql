-- Deletes a batch each of dead letters older than `cutoff`, of workers that ended before `cutoff`
-- or over a day ago, and of expired permits. A null `cutoff` keeps all dead letters. The results
-- are the three counts, in that order. It also deletes what limits remember of idle keys. Locked rows
-- are skipped, so pruning never waits.
create or replace function pgflowq.prune_leftovers(
    cutoff timestamptz, batch_size integer default 1000,
    out set_aside integer, out workers integer, out limit_slots integer
)
language plpgsql security definer as $$
begin
    -- Ids rise with time, so only the lowest ids need to be read to find the old dead letters.
    delete from pgflowq.dead_letters where dead_letter_id = any (array(
        select dead_letter_id from pgflowq.dead_letters
        where created_at < cutoff and dead_letter_id = any (array(
            select dead_letter_id from pgflowq.dead_letters order by dead_letter_id limit batch_size
        ))
        for update skip locked
    ));
    get diagnostics set_aside = row_count;

    delete from pgflowq.workers where worker_id = any (array(
        select worker_id from pgflowq.workers
        where expires_at < least(now(), greatest(cutoff, now() - interval '1 day'))
        limit batch_size for update skip locked
    ));
    get diagnostics workers = row_count;

    delete from pgflowq.limit_permits where ctid = any (array(
        select ctid from pgflowq.limit_permits where expires_at < now()
        limit batch_size for update skip locked
    ));
    get diagnostics limit_slots = row_count;

    -- A run may be deleted before a start that it has answered commits. That start's key is ignored until here.
    delete from pgflowq.idempotency_keys where ctid = any (array(
        select ctid from pgflowq.idempotency_keys
        where run_id < coalesce(
            (select run_id from pgflowq.runs order by run_id limit 1), 'ffffffff-ffff-ffff-ffff-ffffffffffff'
        )
        limit batch_size for update skip locked
    ));

    -- A key's row may be wanted by a claim, which must not wait for this transaction.
    delete from pgflowq.limit_keys where expires_at < now() and limit_name = any (array(
        select limit_name from pgflowq.limits l
        where exists (select from pgflowq.limit_keys where limit_name = l.limit_name and expires_at < now())
        for no key update skip locked
    ));
end
$$;
