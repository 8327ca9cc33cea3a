-- Gives the lanes of these runs a turn in the line `runs`, and wakes the workers that will begin them.
create or replace function pgflowq.add_run_turns(entries pgflowq.keyed_runs[])
returns void
language plpgsql as $$
declare
    batch record;
begin
    for batch in
        select queue_name, array_agg(lane) as lanes from unnest(entries)
        where lane is not null group by queue_name
    loop
        perform pgflowq.add_turns('', batch.lanes);
        if batch.queue_name is not null then
            perform pgflowq.notify_at_commit(pgflowq.queue_table(batch.queue_name));
        end if;
    end loop;
end
$$;
