-- For each entry, in order, the run that has its unique key, or null if none has. An entry without
-- such a key gets its own run.
--
-- Under REPEATABLE READ, a holder that has given its key up is still seen beside the one that the caller
-- has entered since. The later one counts.
create or replace function pgflowq.key_holders(entries pgflowq.keyed_runs[])
returns uuid[]
language plpgsql stable as $$
begin
    return array(
        select case when e.unique_key is null then e.run_id else (
            select run_id from pgflowq.keyed_runs where unique_key = e.unique_key order by place desc limit 1
        ) end
        from unnest(entries) e
    );
end
$$;
