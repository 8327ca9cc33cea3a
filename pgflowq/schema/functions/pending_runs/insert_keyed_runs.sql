-- Inserts those of the entries whose unique keys are free, and gives their lanes a turn.
-- It waits for any transaction that has taken one of the keys, or given it up.
create or replace function pgflowq.insert_keyed_runs(entries pgflowq.keyed_runs[])
returns void
language plpgsql as $$
declare
    entered pgflowq.keyed_runs[];
begin
    -- In order of key, so that two batches cannot deadlock.
    with inserted as (
        insert into pgflowq.keyed_runs as k
        select * from unnest(entries) order by unique_key, place
        on conflict do nothing
        returning k
    )
    select array_agg(k) into entered from inserted;
    perform pgflowq.add_run_turns(entered);
end
$$;
