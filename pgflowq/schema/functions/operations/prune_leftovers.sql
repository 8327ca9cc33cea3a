-- Deletes a batch of the messages that were set aside before `cutoff`, the workers that ended
-- before it or over a day ago, and lapsed limit slots. A null cutoff keeps the messages.
create or replace function pgflowq.prune_leftovers(
    cutoff timestamptz, batch_size integer default 1000,
    out set_aside integer, out workers integer, out limit_slots integer
)
language plpgsql security definer as $$
begin
    -- Ids rise with time, so if the first batch holds no old message, none does.
    delete from pgflowq.set_aside where set_aside_id = any (array(
        select set_aside_id from pgflowq.set_aside
        where set_aside_at < cutoff and set_aside_id = any (array(
            select set_aside_id from pgflowq.set_aside order by set_aside_id limit batch_size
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

    delete from pgflowq.limit_permits where token = any (array(
        select token from pgflowq.limit_permits where expires_at < now()
        limit batch_size for update skip locked
    ));
    get diagnostics limit_slots = row_count;
end
$$;
