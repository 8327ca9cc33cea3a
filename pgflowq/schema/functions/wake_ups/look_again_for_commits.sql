-- The seconds after which a claim must look at a queue again, because a transaction that has sent
-- to it is committing and may not notify. It is null if there is none.
--
-- Call it before reading the queue. Otherwise a commit could fall between the two.
create or replace function pgflowq.look_again_for_commits(channel text)
returns double precision
language plpgsql as $$
begin
    return case when pgflowq.is_held(hashtextextended(channel, 1)) then 0.005 end;
end
$$;
