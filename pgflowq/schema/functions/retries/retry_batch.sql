-- One batch of a bulk retry: retry_runs for those of these outermost runs that have one of `statuses` and
-- are not busy. `refusal` says why one of them was left, if any was.
-- Any wait for a lock soon fails, so that the batch lets go of its runs.
create or replace function pgflowq.retry_batch(
    run_ids uuid[], statuses text[], options jsonb, out changed integer, out busy uuid[], out refusal text
)
language plpgsql security definer set lock_timeout = '200ms' as $$
declare
    locked uuid[];
begin
    select * into locked, busy from pgflowq.lock_for_bulk_action(run_ids, statuses);
    select cardinality(locked) - count(*), min(concat_ws(' ', message, hint)) filter (where hint is not null)
    into changed, refusal
    from pgflowq.retry_runs(locked, options);
end
$$;
