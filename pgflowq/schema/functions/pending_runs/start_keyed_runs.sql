-- Starts runs of a flow that is ordered, unique or debounced. Returns the run that answers each start, in
-- order, and the first steps of those that begin at once. The others are pending: see begin_due_runs.
create or replace function pgflowq.start_keyed_runs(
    starts pgflowq.new_run[], step pgflowq.steps, scope pgflowq.key_scope,
    out holders uuid[], out ready pgflowq.step_ref[]
)
language plpgsql as $$
declare
    debounces constant boolean := step.run_keys ? 'debounce';
    entries constant pgflowq.keyed_runs[] := array(
        select pgflowq.entry_for(s, step.run_keys, scope) from unnest(starts) s
    );
begin
    if step.run_keys ? 'unique_by' and exists (
        select from pgflowq.expiring_runs where expires_at <= statement_timestamp()
    ) then
        -- A run that has expired will never begin, though no worker has cancelled it yet.
        update pgflowq.keyed_runs set unique_key = null where run_id = any (array(
            select run_id from pgflowq.expiring_runs e
            where run_id = any (pgflowq.key_holders(entries)) and expires_at <= statement_timestamp()
                and exists (select from pgflowq.runs where run_id = e.run_id for no key update skip locked)
            for update skip locked
        ));
    end if;

    holders := pgflowq.enter_runs(entries, locks => debounces);
    ready := pgflowq.insert_runs(
        array(
            select s from (select unnest(starts), unnest(holders)) as pair (s, holder)
            where (s).run_id = holder
        ),
        step, are_pending => step.run_keys ?| '{ordered_by, debounce}'
    );
    if debounces then
        perform pgflowq.debounce_runs(starts, entries, holders, step);
    end if;
end
$$;
