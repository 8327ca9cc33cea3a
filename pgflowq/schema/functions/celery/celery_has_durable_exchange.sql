-- Whether an exchange of this kind is recorded, and will not expire.
create or replace function pgflowq.celery_has_durable_exchange(name text, wanted_kind text)
returns boolean
language sql stable security definer as $$
    select exists (
        select from pgflowq.celery_exchanges where exchange = name and kind = wanted_kind and expires_at is null
    )
$$;
