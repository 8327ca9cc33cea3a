-- Moves runs that have never begun to the version of `step`, which may have another name. Such a run has no rows
-- of steps, so only the signals that were sent early name the steps of its former version.
create or replace function pgflowq.move_pending_runs(run_ids uuid[], step pgflowq.steps)
returns void
language plpgsql as $$
begin
    update pgflowq.runs r
    set version_id = step.version_id, flow_name = step.flow_name, retention = step.retention,
        remaining_branches = (select branch_ends from pgflowq.flow_versions where version_id = step.version_id),
        -- See insert_runs on a key that a run of another environment has.
        idempotency_key = case when not exists (
            select from pgflowq.runs
            where idempotency_key = r.idempotency_key and flow_name collate "C" = step.flow_name and run_id <> r.run_id
        ) then idempotency_key end
    where run_id = any (run_ids);
    update pgflowq.run_index set flow_name = step.flow_name where run_id = any (run_ids);
    perform pgflowq.mark_counts_stale(run_ids);

    with sent as (delete from pgflowq.signals where run_id = any (run_ids) returning *)
    insert into pgflowq.signals (run_id, step_id, payload, sent_at)
    select sent.run_id, d.step_id, sent.payload, sent.sent_at
    from sent, lateral (select step_name from pgflowq.steps where step_id = sent.step_id offset 0) former, lateral (
        select step_id from pgflowq.steps
        where version_id = step.version_id and kind = 'wait' and step_name = coalesce(
            (select step_aliases ->> former.step_name from pgflowq.flow_versions where version_id = step.version_id),
            former.step_name
        )
        offset 0
    ) d;
end
$$;
