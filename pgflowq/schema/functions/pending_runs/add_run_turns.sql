-- Gives the lanes of these runs a turn in the line `runs`, and wakes the workers that will begin them.
create or replace function pgflowq.add_run_turns(entries pgflowq.keyed_runs[])
returns void
language plpgsql as $$
begin
    insert into pgflowq.turns (queue_name, line, lane, due_at)
    select '', 'runs', lane, now() from unnest(entries) where lane is not null group by lane;

    perform pgflowq.notify_at_commit(pgflowq.queue_table(queue_name))
    from unnest(entries) where lane is not null and queue_name is not null group by queue_name;
end
$$;
