-- Starts runs that have an idempotency key, or whose flow is ordered, unique or debounced. Returns the run that
-- answers each start, in order, and the first steps of the new runs that begin at once.
create or replace function pgflowq.start_unless_answered(
    starts pgflowq.new_run[], step pgflowq.steps, out run_ids uuid[], out ready pgflowq.step_ref[]
)
language plpgsql as $$
declare
    scope constant pgflowq.key_scope := pgflowq.key_scope_of(step.flow_name);
    has_idempotency_keys constant boolean := (starts[1]).idempotency_key is not null;
    new_starts pgflowq.new_run[];
    holders uuid[];
    answered uuid[];
    answers jsonb;
begin
    run_ids := case
        when has_idempotency_keys then pgflowq.take_idempotency_keys(starts, scope)
        else array(select run_id from unnest(starts))
    end;
    -- A start that is repeated, by its key or by its id, gets the run that it got before and changes nothing.
    new_starts := array(
        select s from (select unnest(starts), unnest(run_ids)) as pair (s, owner)
        where (s).run_id = owner and not exists (select from pgflowq.runs where run_id = owner offset 0)
    );
    if (step.run_keys ?| '{ordered_by, unique_by, debounce}') is true then
        select * into holders, ready from pgflowq.start_keyed_runs(new_starts, step, scope);
        select array_agg((s).run_id), jsonb_object_agg((s).run_id, holder) into answered, answers
        from (select unnest(new_starts), unnest(holders)) as pair (s, holder)
        where (s).run_id <> holder;
    else
        ready := pgflowq.insert_runs(new_starts, step);
    end if;

    if answered is not null then
        run_ids := array(select coalesce((answers ->> run_id::text)::uuid, run_id) from unnest(run_ids) run_id);
        if (starts[1]).scheduled_for is not null then
            -- These ticks have no run of their own, so a backfill may still start one.
            delete from pgflowq.idempotency_keys where run_id = any (answered);
        elsif has_idempotency_keys then
            update pgflowq.idempotency_keys set run_id = (answers ->> run_id::text)::uuid where run_id = any (answered);
        end if;
    end if;
    if answered is not null or cardinality(new_starts) < cardinality(starts) then
        perform pgflowq.wait_for_standby();
    end if;
end
$$;
