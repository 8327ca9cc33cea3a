-- Those of the queues that are paused. A worker asks when the channel `pgflowq_pauses` is notified, and gives
-- back what it has prefetched from them.
create or replace function pgflowq.paused_queues(names text[])
returns text[]
language plpgsql stable security definer as $$
begin
    return array(select queue_name from pgflowq.queues where queue_name = any (names) and paused);
end
$$;
