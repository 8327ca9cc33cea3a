-- One try of enter_runs. Returns null if a key changed hands meanwhile, or a holder could not be locked.
--
-- It waits for runs in order of id, and then for keys in order of key, so two batches cannot deadlock.
-- A first try waits for no run, since the holders are seldom locked.
create or replace function pgflowq.try_to_enter_runs(
    entries pgflowq.keyed_runs[], locks boolean, is_first_try boolean
)
returns uuid[]
language plpgsql as $$
declare
    earlier_holders constant uuid[] := pgflowq.key_holders(entries);
    holders uuid[];
begin
    if locks and not is_first_try then
        perform pgflowq.lock_runs(earlier_holders);
    end if;
    perform pgflowq.insert_keyed_runs(entries);
    holders := pgflowq.key_holders(entries);

    if not locks then
        -- A unique run that has ended since this call began is still a true answer.
        holders := array(
            select coalesce(holder, earlier) from unnest(holders, earlier_holders) as h (holder, earlier)
        );
    elsif exists (
        select from pgflowq.runs r
        where run_id = any (holders) and not exists (
            select from pgflowq.runs where run_id = r.run_id for no key update skip locked
        )
    ) then
        return null;
    elsif pgflowq.key_holders(entries) <> holders then
        return null;
    end if;
    return case when array_position(holders, null) is null then holders end;
end
$$;
