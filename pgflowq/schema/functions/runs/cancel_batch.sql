-- One batch of a bulk cancel: cancels those of these outermost runs that are going and not busy.
-- Any wait for a lock soon fails, so that the batch lets go of its runs.
create or replace function pgflowq.cancel_batch(run_ids uuid[], out changed integer, out busy uuid[])
language plpgsql security definer set lock_timeout = '200ms' as $$
declare
    locked uuid[];
begin
    select * into locked, busy from pgflowq.lock_for_bulk_action(run_ids, '{started}');
    perform pgflowq.stop_runs(array(
        select (unnest(locked), 'cancelled', null, null, null)::pgflowq.run_stop
    ));
    changed := cardinality(locked);
end
$$;
