-- Whether celery_bind has bound a queue to an exchange by this very key.
create or replace function pgflowq.celery_is_bound(queue text, source text, key text)
returns boolean
language sql stable security definer as $$
    select exists (
        select from pgflowq.celery_bindings where exchange = source and binding_key = key and queue_name = queue
    )
$$;
