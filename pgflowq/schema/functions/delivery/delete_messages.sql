-- Deletes messages for good. With tokens, only those whose lease is still the caller's.
create or replace function pgflowq.delete_messages(
    queue text, message_ids bigint[], lease_tokens integer[] default null
)
returns void
language plpgsql as $$
begin
    execute 'select pgflowq_queues.delete_' || pgflowq.pgmq_name(queue) || '($1, $2)'
    using message_ids, lease_tokens;
end
$$;
