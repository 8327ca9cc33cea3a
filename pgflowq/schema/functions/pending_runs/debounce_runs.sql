-- Makes each pending run what the last start that it has answered would have made, and puts its beginning off.
-- The three arrays have an item for each start, and the caller has locked the `holders`.
create or replace function pgflowq.debounce_runs(
    starts pgflowq.new_run[], entries pgflowq.keyed_runs[], holders uuid[], step pgflowq.steps
)
returns void
language plpgsql as $$
declare
    -- The starts of one call share their expiry.
    expiry constant timestamptz := (starts[1]).expires_at;
    moved pgflowq.keyed_runs[];
    answering constant uuid[] := array(
        select distinct holder from (select unnest(starts), unnest(holders)) as each_start (s, holder)
        where holder <> (s).run_id
    );
    outdated constant uuid[] := array(
        select run_id from pgflowq.runs where run_id = any (answering) and version_id <> step.version_id
    );
begin
    if answering = '{}' then
        return;
    elsif outdated <> '{}' then
        perform pgflowq.move_pending_runs(outdated, step);
    end if;
    perform pgflowq.unindex_labels(array_agg(run_id), array_agg(labels))
    from pgflowq.runs where run_id = any (answering) and labels is not null;
    with latest as materialized (
        select distinct on (holder) holder, s, e,
            (select k from pgflowq.keyed_runs k where run_id = holder) as before
        from (select unnest(starts), unnest(entries), unnest(holders)) as each_start (s, e, holder)
        where holder <> (s).run_id
        order by holder, (e).place desc
    ),
    replaced as (
        update pgflowq.runs r
        set input = coalesce((s).input, 'null'), labels = (s).labels, key_fields = (s).key_fields,
            priority = coalesce((s).priority, 0), not_before = (s).not_before, selected_steps = (s).selected_steps,
            release_id = (s).release_id, pinned_commit = (s).pinned_commit, trace_context = (s).trace_context
        from latest where r.run_id = any (array[holder])
    ),
    put_off as (
        update pgflowq.keyed_runs k
        set deadline = least(k.deadline, (e).deadline),
            due_at = greatest(least((e).due_at, k.deadline), (s).not_before),
            -- The new input may have another key for ordered_by. Without one, the lane is named after the run.
            lane = replace((e).lane, '~' || (e).run_id, '~' || holder),
            other_lanes = (e).other_lanes, queue_name = (e).queue_name
        from latest where k.run_id = any (array[holder])
        returning before, k as after
    )
    select array_agg(before) || array_agg(after) into moved
    from put_off where (before).lane <> (after).lane or (after).due_at < (before).due_at;
    perform pgflowq.add_run_turns(moved);
    perform pgflowq.index_labels(answering);

    delete from pgflowq.expiring_runs where run_id = any (answering);
    if expiry is not null then
        insert into pgflowq.expiring_runs select unnest(answering), expiry;
    end if;
end
$$;
