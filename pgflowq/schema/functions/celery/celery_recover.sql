-- Puts back the messages whose leases ran out, and returns the seconds until the next one does,
-- or `poll_seconds` if that is sooner. After an expensive search it asks for a longer pause instead.
-- A message whose task is marked as begun is deleted, since that task must not run again.
--
-- When a message kills its worker, the other messages that the worker had prefetched lose their
-- leases too. So after two losses a message waits in the lane "suspect", from which a consumer takes
-- one at a time. Then only the message that is at fault goes on to become a dead letter.
create or replace function pgflowq.celery_recover(
    queue text, max_lost_leases integer, poll_seconds float8 default null
)
returns float8
language plpgsql security definer as $$
declare
    store text := (pgflowq.celery_place(queue)).store;
    first_lease record;
    batch record;
begin
    if store is null then
        return poll_seconds;
    end if;
    first_lease := pgflowq.next_lease_expiry(store);
    if first_lease.expires_at <= clock_timestamp() then
        for batch in
            select lost_leases >= max_lost_leases as is_exhausted,
                array_agg(message_id) as ids, array_agg(lease_token) as tokens,
                array_agg(case when lost_leases >= 2 and store = queue then 'suspect' end) as lanes,
                array_agg(format('Its worker was lost %s times.', lost_leases)) as reasons
            from pgflowq.lease_expired(store, 1000, interval '1 minute')
            group by 1
        loop
            perform pgflowq.celery_delete_begun(store, batch.ids, batch.tokens);
            if batch.is_exhausted then
                perform pgflowq.move_to_dead_letters(store, batch.ids, batch.tokens, batch.reasons);
            else
                perform pgflowq.release_messages(store, batch.ids, batch.tokens, null, batch.lanes);
            end if;
        end loop;
        first_lease := pgflowq.next_lease_expiry(store);
    end if;
    if first_lease.expires_at <= clock_timestamp() then
        return 0;
    end if;
    return greatest(
        least(extract(epoch from first_lease.expires_at - clock_timestamp()), poll_seconds),
        extract(epoch from first_lease.ask_again_in)
    );
end
$$;
