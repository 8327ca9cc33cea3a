-- Leases the first due messages of a lane, without ever waiting. The token is the message's read
-- count, which only rises. Starting at the lane's first message skips its dead index entries.
-- With a `worker`, each message also gets that worker's claim on the flow task that it names.
create or replace function pgflowq.lease_messages(
    queue text, lane text, first_due_at timestamptz, wanted integer, lease interval,
    worker uuid default null, first_message_id bigint default 0,
    out messages pgflowq.leased_message[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.lease_' || pgflowq.pgmq_name(queue) || '($1, $2, $3, $4, $5, $6)'
    into messages using lane, first_due_at, first_message_id, wanted, lease, worker;
end
$$;
