-- Enters runs of one flow in keyed_runs, unless others have their unique keys. Returns for each, in order,
-- the run that has its key, which may be itself. With `locks`, those runs are locked and so keep their keys.
--
-- It waits for any transaction that has taken one of the keys, or given it up.
create or replace function pgflowq.enter_runs(entries pgflowq.keyed_runs[], locks boolean default false)
returns uuid[]
language plpgsql as $$
declare
    holders uuid[];
    is_first_try boolean := true;
begin
    if not exists (select from unnest(entries) where unique_key is not null) then
        perform pgflowq.insert_keyed_runs(entries);
        return array(select run_id from unnest(entries));
    end if;

    while holders is null loop
        if cardinality(entries) = 1 then
            -- One entry that fails has taken no key, so the caller's transaction is spared a savepoint.
            holders := pgflowq.try_to_enter_runs(entries, locks, is_first_try);
        else
            begin
                holders := pgflowq.try_to_enter_runs(entries, locks, is_first_try);
                if holders is null then
                    -- This gives back the keys and locks of the try, or the next would wait out of order.
                    raise exception 'The try has failed.';
                end if;
            exception when raise_exception then
                null;
            end;
        end if;
        is_first_try := false;
    end loop;
    return holders;
end
$$;
