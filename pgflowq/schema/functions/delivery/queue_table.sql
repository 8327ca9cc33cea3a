-- The name of a queue's PGMQ table. Its name is also the queue's notification channel.
create or replace function pgflowq.queue_table(queue text)
returns text
language sql immutable
return 'pgmq.q_' || pgflowq.pgmq_name(queue);
