-- Deletes a message and sends another that is leased from the start, with the token 1. Nobody is
-- woken for it. Whoever watched the queue for the old lease's expiry sees the new one.
create or replace function pgflowq.replace_message(
    queue text, old_message_id bigint, body jsonb, lane text, lease interval, out message_id bigint
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.replace_' || pgflowq.pgmq_name(queue) || '($1, $2, $3, $4)'
    into message_id using old_message_id, body, lane, lease;
end
$$;
