-- Deletes an exchange and its bindings. The queues stay.
create or replace function pgflowq.celery_delete_exchange(name text)
returns void
language plpgsql security definer as $$
begin
    delete from pgflowq.celery_bindings where exchange = name;
    delete from pgflowq.celery_exchanges where exchange = name;
end
$$;
