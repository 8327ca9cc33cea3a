-- lease_messages for messages that peek_messages has shown. Those that are locked or taken are left out.
create or replace function pgflowq.lease_by_id(
    queue text, message_ids bigint[], lease interval, worker uuid, out messages pgflowq.leased_message[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.pick_' || pgflowq.pgmq_name(queue) || '($1, $2, $3)'
    into messages using message_ids, lease, worker;
end
$$;
