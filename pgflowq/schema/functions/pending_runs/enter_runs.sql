-- Enters runs in keyed_runs, unless others have their unique keys. Returns for each, in order, the run
-- that has its key now, which may be itself. With `locks`, those runs are locked and so keep their keys.
--
-- It waits for any transaction that has taken one of the keys, or given it up.
create or replace function pgflowq.enter_runs(entries pgflowq.keyed_runs[], locks boolean default false)
returns uuid[]
language plpgsql as $$
declare
    entered pgflowq.keyed_runs[];
    holders uuid[];
    locked uuid[];
begin
    loop
        -- In order of key, so that two batches cannot deadlock.
        with inserted as (
            insert into pgflowq.keyed_runs as k
            select * from unnest(entries) order by unique_key, place
            on conflict do nothing
            returning k
        )
        select array_agg(k) into entered from inserted;
        perform pgflowq.add_run_turns(entered);

        holders := array(
            select case when e.unique_key is null then e.run_id
                else (select run_id from pgflowq.keyed_runs where unique_key = e.unique_key)
            end
            from unnest(entries) e
        );
        -- A holder may have given its key up since it turned us away, or before we had its lock.
        continue when array_position(holders, null) is not null;
        exit when not locks or holders = locked;
        perform pgflowq.lock_runs(holders);
        locked := holders;
    end loop;
    return holders;
end
$$;
