-- Pauses or resumes a queue, and returns whether that changed anything.
create or replace function pgflowq.pause_queue(queue text, pause boolean)
returns boolean
language plpgsql security definer as $$
begin
    update pgflowq.queues set paused = pause where queue_name = queue and paused <> pause;
    if not found then
        return false;
    end if;
    -- Wake the queue's workers, so that they notice a resumed queue at once.
    perform pgflowq.notify_at_commit(pgflowq.queue_table(queue));
    return true;
end
$$;
