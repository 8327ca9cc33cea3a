-- Marks a leased message whose task is about to begin and must not run twice. Returns false if the lease is no
-- longer the caller's. It is safe to repeat, and a release of the message takes the mark away.
create or replace function pgflowq.celery_mark_begun(
    store text, message_id bigint, lease_token integer, out is_marked boolean
)
language plpgsql security definer as $$
begin
    execute 'select pgflowq_queues.mark_' || pgflowq.pgmq_name(store) || '($1, $2)'
    into is_marked using message_id, lease_token;
end
$$;
