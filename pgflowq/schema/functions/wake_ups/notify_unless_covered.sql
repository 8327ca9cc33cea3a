-- Notifies a channel, unless it is a queue's and another transaction is about to wake that queue's
-- workers. Call it only just before the commit. It waits for no lock.
--
-- The other's notification may arrive before this transaction has committed. So each holds a shared
-- lock until it has, which tells a claim to look again: see look_again_for_commits.sql.
create or replace function pgflowq.notify_unless_covered(channel text)
returns void
language sql
return case
    when not (starts_with(channel, 'pgmq.') or starts_with(channel, 'pgflowq.transient.'))
        -- This fails only while a claim is testing the lock.
        or not pg_try_advisory_xact_lock_shared(hashtextextended(channel, 1))
        then pg_notify(channel, '')
    -- One transaction at a time answers for a queue.
    when not pg_try_advisory_xact_lock(hashtextextended(channel, 2))
        then null
    -- However many queues there are, only three transactions at a time notify their own, and a
    -- fourth wakes every queue on behalf of the rest.
    when pg_try_advisory_xact_lock(hashtextextended('pgflowq.notifier', 1))
        or pg_try_advisory_xact_lock(hashtextextended('pgflowq.notifier', 2))
        or pg_try_advisory_xact_lock(hashtextextended('pgflowq.notifier', 3))
        then pg_notify(channel, '')
    when pg_try_advisory_xact_lock(hashtextextended('pgflowq.notifier', 4))
        then pg_notify('pgflowq_all_queues', '')
end;
