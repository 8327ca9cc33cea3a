-- Forgets the rates and pauses of a limit's keys, which mean nothing once its `per` has changed. If it has
-- none any more, the tasks that are running count against the whole limit. The caller holds the limit's lock.
create or replace function pgflowq.forget_limit_keys(changed pgflowq.limits)
returns void
language plpgsql as $$
begin
    delete from pgflowq.limit_keys where limit_name = changed.limit_name;
    -- A report that is freeing a permit waits for the limit's lock next, so its permit is skipped.
    update pgflowq.limit_permits set key = ''
    where changed.per is null and ctid = any (array(
        select ctid from pgflowq.limit_permits where limit_name = changed.limit_name for update skip locked
    ));
end
$$;
