-- The first waiting messages of each lane that are due by a time, in order, without leasing them.
-- `most` says how many of each lane. If it is null, one.
create or replace function pgflowq.peek_messages(
    queue text, lanes text[], most integer[], due_by timestamptz, out messages pgflowq.candidate[]
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.peek_' || pgflowq.pgmq_name(queue) || '($1, $2, $3)'
    into messages using lanes, most, due_by;
end
$$;
