-- Wakes a channel's listeners when this transaction commits. Whatever sends a message, or can run in
-- a caller's transaction, uses this in place of pg_notify. README.md says why, under "Wake-ups".
create or replace function pgflowq.notify_at_commit(channel text)
returns void
language plpgsql as $$
begin
    -- Our own connections set this, where the commit follows the statement at once.
    if current_setting('pgflowq.autocommit', true) is distinct from 'on' then
        insert into pgflowq.pending_notifications values (channel);
    else
        perform pgflowq.notify_unless_covered(channel);
    end if;
end
$$;
