-- Pauses or resumes a queue, and returns whether that changed anything.
create or replace function pgflowq.pause_queue(queue text, pause boolean)
returns boolean
language plpgsql security definer as $$
begin
    update pgflowq.queues set paused = pause where queue_name = queue and paused <> pause;
    if not found then
        return false;
    end if;
    -- Workers give back what they have prefetched from a paused queue, and look at a resumed one.
    perform pgflowq.notify_at_commit(case when pause then 'pgflowq_pauses' else pgflowq.queue_table(queue) end);
    return true;
end
$$;
