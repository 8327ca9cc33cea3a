-- Ends leases, given as an array of [store, message id, lease token, outcome, reason]. One that
-- is no longer the caller's is skipped, so this is safe to repeat. The outcome 'set_aside' makes a
-- message a dead letter. 'abandoned' releases it, unless its task is marked as begun.
create or replace function pgflowq.celery_settle(settlements jsonb)
returns void
language plpgsql security definer as $$
declare
    batch record;
begin
    for batch in
        select s ->> 0 as store, s ->> 3 as outcome, array_agg(s ->> 4) as reasons,
            array_agg((s -> 1)::bigint) as ids, array_agg((s -> 2)::integer) as tokens
        from jsonb_array_elements(settlements) s
        group by 1, 2
    loop
        case batch.outcome
            when 'done' then
                perform pgflowq.delete_messages(batch.store, batch.ids, batch.tokens);
            when 'released' then
                perform pgflowq.release_messages(batch.store, batch.ids, batch.tokens, null, null);
            when 'abandoned' then
                perform pgflowq.celery_delete_begun(batch.store, batch.ids, batch.tokens);
                perform pgflowq.release_messages(batch.store, batch.ids, batch.tokens, null, null);
            when 'set_aside' then
                perform pgflowq.move_to_dead_letters(
                    batch.store, batch.ids, batch.tokens, batch.reasons
                );
            when 'lost' then
                -- The lease runs out now, and celery_recover counts it.
                perform pgflowq.renew_leases(batch.store, batch.ids, batch.tokens, interval '0');
        end case;
    end loop;
end
$$;
