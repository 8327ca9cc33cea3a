-- Cancels a batch of the pending runs whose first task would wait in a queue. The first call passes a null
-- `up_to` and is given the latest place, so that runs which are started during the purge are kept.
create or replace function pgflowq.purge_pending_runs(
    queue text, inout up_to bigint, batch_size integer, out cancelled_runs integer
)
language plpgsql security definer as $$
declare
    run_ids uuid[];
begin
    up_to := coalesce(up_to, nextval('pgflowq.places'));
    run_ids := array(
        select run_id from pgflowq.keyed_runs k
        where queue_name = queue and place between 1 and up_to and lane is not null
            and exists (select from pgflowq.runs where run_id = k.run_id and finished_at is null offset 0)
        limit batch_size
    );
    perform pgflowq.lock_runs(run_ids);
    -- One may have begun before we had its lock, and its task may be running.
    run_ids := array(select run_id from pgflowq.keyed_runs where run_id = any (run_ids) and place > 0);
    perform pgflowq.stop_runs(array(
        select (unnest(run_ids), 'cancelled', null, null, null)::pgflowq.run_stop
    ));
    cancelled_runs := cardinality(run_ids);
end
$$;
