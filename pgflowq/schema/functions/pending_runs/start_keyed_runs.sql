-- Starts runs of a flow that is ordered, unique or debounced. Returns the run that answers each start, in
-- order, and the first steps of those that begin at once. The others are pending: see begin_due_runs.
create or replace function pgflowq.start_keyed_runs(
    starts pgflowq.new_run[], step pgflowq.steps, out run_ids uuid[], out ready pgflowq.step_ref[]
)
language plpgsql as $$
declare
    debounces constant boolean := step.run_keys ? 'debounce';
    new_starts pgflowq.new_run[];
    entries pgflowq.keyed_runs[];
    holders uuid[];
    turned_away uuid[];
    answers jsonb;
begin
    -- A start that is repeated gets the run that it made before, and changes nothing.
    select coalesce(array_agg(s), '{}'),
        array_agg(pgflowq.entry_for(s.run_id, s.key_fields, s.not_before, step))
    into new_starts, entries
    from unnest(starts) s
    where pgflowq.run_of_start(s.run_id, step.flow_name, s.idempotency_key) is null;

    holders := pgflowq.enter_runs(entries, locks => debounces);
    ready := pgflowq.insert_runs(
        array(
            select s from (select unnest(new_starts), unnest(holders)) as pair (s, holder)
            where (s).run_id = holder
        ),
        step, are_pending => step.run_keys ?| '{ordered_by, debounce}'
    );
    if debounces then
        perform pgflowq.debounce_runs(new_starts, entries, holders);
    end if;
    -- An idempotency key may have turned a run away after it was entered.
    turned_away := array(
        select run_id from unnest(entries) e
        where not exists (select from pgflowq.runs where run_id = e.run_id offset 0)
    );
    perform pgflowq.release_keys(turned_away);

    -- A start that such a run has answered gets null, so that the caller makes it again.
    select jsonb_object_agg((s).run_id, holder) into answers
    from (select unnest(new_starts), unnest(holders)) as pair (s, holder)
    where holder not in (select unnest(turned_away));
    run_ids := array(
        select coalesce(
            pgflowq.run_of_start(s.run_id, step.flow_name, s.idempotency_key),
            (answers ->> s.run_id::text)::uuid
        )
        from unnest(starts) s
    );
end
$$;
