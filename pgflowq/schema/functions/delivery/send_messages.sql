-- Sends messages and returns their ids, in order. A null time means now.
create or replace function pgflowq.send_messages(
    queue text, bodies jsonb[], lanes text[], due_at timestamptz[], out message_ids bigint[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.send_' || pgflowq.pgmq_name(queue) || '($1, $2, $3)'
    into message_ids using bodies, lanes, due_at;
    if '~' <= any (lanes collate "C") then
        perform pgflowq.add_turns(queue, lanes, due_at);
    end if;
end
$$;
