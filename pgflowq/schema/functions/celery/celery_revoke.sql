-- Stores revokes. One by stamp covers the messages sent so far. One by id also covers those of
-- the next three hours, which is as long as a worker remembers it: a chain sends its tasks late.
create or replace function pgflowq.celery_revoke(stamps text[], stamp_values text[])
returns void
language plpgsql security definer as $$
begin
    insert into pgflowq.celery_revokes (stamp, value, sent_before)
    select distinct stamp, value, now() + case stamp when '' then interval '3 hours' else '0' end
    from unnest(stamps, stamp_values) as r (stamp, value)
    order by 1, 2
    on conflict (stamp, value) do update set sent_before = excluded.sent_before;
end
$$;
