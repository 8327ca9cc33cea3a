-- Wakes the workers of every queue whose steps name one of these limits.
create or replace function pgflowq.wake_limited_queues(names text[])
returns void
language plpgsql as $$
begin
    perform pgflowq.notify_at_commit(pgflowq.queue_table(queue_name))
    from (
        select distinct (select queue_name from pgflowq.steps where step_id = s.step_id)
        from pgflowq.step_limits s where limit_name = any (names)
    ) limited;
end
$$;
