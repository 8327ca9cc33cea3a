-- The deferred trigger on pending_notifications. It fires twice for each row.
--
-- For the insert, it deletes the row. That puts the second firing behind the caller's own deferred
-- checks, which may wait or fail. For the delete, it notifies.
create or replace function pgflowq.send_pending_notification()
returns trigger
language plpgsql security definer as $$
begin
    if tg_op = 'INSERT' then
        delete from pgflowq.pending_notifications where ctid = new.ctid;
    elsif pg_trigger_depth() > 1 then
        -- The second firing came within the first, so the caller has made all constraints
        -- immediate. This is not the commit yet.
        set constraints pgflowq.send_at_commit deferred;
        insert into pgflowq.pending_notifications values (old.channel);
    elsif current_setting('max_prepared_transactions') <> '0'
        and current_query() ~* '\mprepare\s+transaction\M'
    then
        -- PostgreSQL cannot prepare a transaction that has notified. The next poll finds its work.
        null;
    else
        perform pgflowq.notify_unless_covered(old.channel);
    end if;
    return null;
end
$$;
