-- Records an exchange. The latest declaration decides its kind.
create or replace function pgflowq.celery_declare_exchange(
    name text, wanted_kind text, auto_delete boolean
)
returns void
language plpgsql security definer as $$
begin
    -- Every connection declares its exchanges, and nearly none has anything to write.
    if auto_delete or not exists (
        select from pgflowq.celery_exchanges
        where exchange = name and kind = wanted_kind and expires_at is null
    ) then
        insert into pgflowq.celery_exchanges (exchange, kind, expires_at)
        values (name, wanted_kind, case when auto_delete then now() + interval '1 minute' end)
        on conflict (exchange) do update set kind = excluded.kind, expires_at = excluded.expires_at;
    end if;
end
$$;
