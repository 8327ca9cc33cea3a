-- Gives each pending run the input of the last start that it has answered, and puts its beginning off.
-- The three arrays have an item for each start, and the caller has locked the `holders`.
create or replace function pgflowq.debounce_runs(
    starts pgflowq.new_run[], entries pgflowq.keyed_runs[], holders uuid[]
)
returns void
language plpgsql as $$
declare
    moved pgflowq.keyed_runs[];
    answering constant uuid[] := array(
        select holder from (select unnest(starts), unnest(holders)) as each_start (s, holder)
        where holder <> (s).run_id
    );
begin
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
        set input = coalesce((s).input, 'null'), labels = (s).labels, key_fields = (s).key_fields
        from latest where r.run_id = any (array[holder])
    ),
    put_off as (
        update pgflowq.keyed_runs k
        set due_at = least(greatest(k.due_at, (e).due_at), k.deadline),
            -- The new input may have another key for ordered_by.
            lane = case when starts_with(k.lane, '~' || holder) then k.lane else (e).lane end
        from latest where k.run_id = any (array[holder])
        returning before, k as after
    )
    select array_agg(before) || array_agg(after) into moved
    from put_off where (before).lane <> (after).lane;
    perform pgflowq.add_run_turns(moved);
    perform pgflowq.index_labels(answering);
end
$$;
