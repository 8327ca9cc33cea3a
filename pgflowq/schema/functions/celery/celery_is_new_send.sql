-- Notes a sender's number for a queue, and says whether it is higher than any before.
create or replace function pgflowq.celery_is_new_send(sender_id uuid, queue text, send_number integer)
returns boolean
language plpgsql as $$
begin
    -- The expiry changes only once an hour, so most updates need not touch its index.
    insert into pgflowq.celery_receipts as r (sender, queue_name, last_number, expires_at)
    values (sender_id, queue, send_number, date_trunc('hour', now()) + interval '2 hours')
    on conflict (sender, queue_name) do update
    set last_number = excluded.last_number, expires_at = excluded.expires_at
    where r.last_number < excluded.last_number;
    return found;
end
$$;
