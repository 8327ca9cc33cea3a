-- Wakes a channel's listeners once this transaction has committed. The engine always uses this in place
-- of pg_notify. README.md says why, under "Wake-ups".
create or replace function pgflowq.notify_at_commit(channel text)
returns void
language plpgsql as $$
declare
    listeners constant bigint := pgflowq.listeners_lock(channel);
begin
    if current_setting('pgflowq.notifies_after_commit', true) is distinct from 'on' then
        insert into pgflowq.pending_notifications values (channel);
    elsif listeners is null or pgflowq.is_held(listeners) then
        -- One of our own connections, which reads this and calls notify_after_commit. No setting of
        -- client_min_messages hides the level `info`.
        raise info using errcode = 'PQ100', message = channel;
    end if;
end
$$;

-- Notifies channels from a transaction that writes nothing, and so waits for no disk.
create or replace function pgflowq.notify_after_commit(channels text[])
returns void
language plpgsql security definer as $$
begin
    perform pgflowq.notify_unless_covered(channel) from unnest(channels) channel;
end
$$;
