-- Deletes those of the outermost runs in `run_ids` whose steps, tasks and subflows had all ended by
-- `cutoff`. `examined` is how many of them it came to, in their order. `deleted` includes subflows.
--
-- A run and its subflows are deleted together or not at all, so it stops once it has met
-- `task_budget` steps and tasks. A locked run is skipped, since whoever holds it is changing it.
create or replace function pgflowq.delete_runs(
    run_ids uuid[], cutoff timestamptz, dry_run boolean, task_budget integer,
    out examined integer, out deleted integer
)
language plpgsql as $$
declare
    -- A cursor works out each run only when it is fetched, so none is read beyond the budget.
    -- A stopped run's failure handler and uninterruptible tasks may end later than the run.
    families no scroll cursor for
        select c.run_id, c.position, f.*
        from unnest(run_ids) with ordinality c (run_id, position), lateral (
            select sum(greatest(1, s.count, t.count, s.items)) as tasks,
                max(greatest(coalesce(r.finished_at, 'infinity'), s.ended_at, t.ended_at)) as ended_at
            from (
                    select run_id, finished_at from pgflowq.runs where run_id = c.run_id
                    union all
                    select run_id, finished_at from pgflowq.runs where root_run_id = c.run_id
                ) r,
                lateral (
                    select count(*), max(coalesce(finished_at, 'infinity')) as ended_at,
                        sum(total_tasks) as items
                    from pgflowq.run_steps where run_id = r.run_id
                ) s,
                lateral (
                    select count(*), max(coalesce(finished_at, 'infinity')) as ended_at
                    from pgflowq.run_tasks where run_id = r.run_id
                ) t
        ) f
        -- A run with an embedded task has no steps, and no subflows.
        where (select task_message_id is null from pgflowq.runs where run_id = c.run_id);
    unended uuid[] := '{}';
    ended uuid[];
    with_steps uuid[];
    with_labels uuid[];
    their_labels jsonb[];
begin
    examined := cardinality(run_ids);
    for family in families loop
        -- A run that keeps its place in a lane has a failure handler that has yet to start.
        if family.ended_at >= cutoff or exists (select from pgflowq.keyed_runs where run_id = family.run_id) then
            unended := unended || family.run_id;
        end if;
        task_budget := task_budget - family.tasks;
        if task_budget <= 0 then
            examined := family.position;
            exit;
        end if;
    end loop;
    ended := array(select unnest(run_ids[:examined]) except select unnest(unended));

    if dry_run then
        deleted := cardinality(ended)
            + (select count(*) from pgflowq.runs where root_run_id = any (ended));
        return;
    end if;

    -- The time is checked again under the lock, in case the run has just been retried.
    with gone as (
        delete from pgflowq.runs where run_id = any (array(
            select run_id from pgflowq.runs where run_id = any (ended) and finished_at < cutoff
            for update skip locked
        ))
        returning run_id, task_message_id, labels
    )
    select array_agg(run_id), array_agg(run_id) filter (where task_message_id is null),
        array_agg(run_id) filter (where labels is not null), array_agg(labels) filter (where labels is not null)
    into ended, with_steps, with_labels, their_labels from gone;
    with gone as (delete from pgflowq.runs where root_run_id = any (with_steps) returning run_id, labels)
    select ended || array_agg(run_id), with_steps || array_agg(run_id),
        with_labels || array_agg(run_id) filter (where labels is not null),
        their_labels || array_agg(labels) filter (where labels is not null)
    into ended, with_steps, with_labels, their_labels from gone;

    deleted := coalesce(cardinality(ended), 0);
    perform pgflowq.unindex_labels(with_labels, their_labels);
    perform pgflowq.mark_counts_stale(ended);
    delete from pgflowq.expiring_runs where run_id = any (ended);
    delete from pgflowq.idempotency_keys where run_id = any (ended);
    delete from pgflowq.checkpoints where run_id = any (ended);
    delete from pgflowq.checkpoint_signals where run_id = any (ended);
    delete from pgflowq.stream_items where run_id = any (ended);
    if with_steps is null then
        return;
    end if;
    delete from pgflowq.run_index where run_id = any (with_steps);
    delete from pgflowq.run_steps where run_id = any (with_steps);
    delete from pgflowq.run_tasks where run_id = any (with_steps);
    delete from pgflowq.item_packs where run_id = any (with_steps);
    delete from pgflowq.failed_attempts where run_id = any (with_steps);
    delete from pgflowq.signals where run_id = any (with_steps);
    delete from pgflowq.past_events where run_id = any (with_steps);
    delete from pgflowq.stopped_runs_with_tasks where run_id = any (with_steps);
end
$$;
