-- Like recover_lost_tasks, but returns only how many there were. Workers of earlier releases call it.
create or replace function pgflowq.settle_lost_tasks(batch jsonb)
returns integer
language plpgsql security definer as $$
begin
    return (select count(*) from pgflowq.recover_lost_tasks(batch));
end
$$;
