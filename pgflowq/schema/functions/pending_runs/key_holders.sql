-- For each entry, in order, the run that has its unique key, or null if none has.
--
-- Under REPEATABLE READ, a holder that has given its key up is still seen beside the one that the caller
-- has entered since. The later one counts.
create or replace function pgflowq.key_holders(entries pgflowq.keyed_runs[])
returns uuid[]
language plpgsql stable as $$
begin
    return array(
        select (select run_id from pgflowq.keyed_runs where unique_key = e.unique_key order by place desc limit 1)
        from unnest(entries) e
    );
end
$$;
