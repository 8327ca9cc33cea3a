-- When a lane's first waiting message is due, or null if it has none. `head` was its first a moment
-- ago. Starting there skips the lane's dead index entries.
create or replace function pgflowq.next_due_in_lane(
    queue text, head pgflowq.lane_head, out due_at timestamptz
)
language plpgsql as $$
begin
    execute 'select pgflowq_queues.next_' || pgflowq.pgmq_name(queue) || '($1)' into due_at using head;
end
$$;
