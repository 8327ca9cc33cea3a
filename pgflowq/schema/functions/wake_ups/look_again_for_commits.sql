-- The seconds after which a claim must look at a queue again, because a transaction that has sent
-- to it is committing and may not notify. It is null if there is none.
--
-- Call it before reading the queue. Otherwise a commit could fall between the two.
create or replace function pgflowq.look_again_for_commits(channel text)
returns double precision
language plpgsql as $$
begin
    -- Only a session's lock can be given back at once. Nothing, not even a cancel, can come between
    -- two calls of one expression, so the session never keeps it.
    return case
        when not pg_try_advisory_lock(hashtextextended(channel, 1)) then 0.005::double precision
        when pg_advisory_unlock(hashtextextended(channel, 1)) then null
    end;
end
$$;
