-- An exchange's kind, or null if it has not been declared.
create or replace function pgflowq.celery_exchange_kind(name text)
returns text
language plpgsql stable security definer as $$
begin
    return (select kind from pgflowq.celery_exchanges where exchange = name);
end
$$;
