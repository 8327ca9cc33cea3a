-- Keeps leases from being taken over, and their messages from being deleted, until this transaction ends.
-- They can still be renewed. It never waits, and says for each, in order: `held`, `lost` or `busy`.
create or replace function pgflowq.hold_leases(
    queue text, message_ids bigint[], lease_tokens integer[], out outcomes text[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.hold_' || pgflowq.pgmq_name(queue) || '($1, $2)'
    into outcomes using message_ids, lease_tokens;
end
$$;
