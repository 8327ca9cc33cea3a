-- Deletes the next batch of the runs whose own retention has run out, no earlier than `after`.
-- `reached` is the next call's `after`. The caller holds the lock on `retention_pass`.
create or replace function pgflowq.prune_due_runs(
    after timestamptz, run_budget integer default 2000, task_budget integer default 5000,
    out reached timestamptz, out deleted integer, out goes_on boolean
)
language plpgsql as $$
declare
    listed record;
    taken tid[] := '{}';
    due_runs uuid[] := '{}';
    examined integer;
begin
    reached := after;
    deleted := 0;
    goes_on := false;
    for listed in
        select ctid, due_at, run_ids from pgflowq.pending_deletions
        where due_at >= after and due_at <= now()
        order by due_at
    loop
        reached := listed.due_at;
        taken := taken || listed.ctid;
        due_runs := due_runs || listed.run_ids;
        goes_on := cardinality(due_runs) >= run_budget;
        exit when goes_on;
    end loop;
    if not found then
        return;
    end if;

    delete from pgflowq.pending_deletions where ctid = any (taken);
    -- A run may have been retried since it was listed. If it completes again, it is listed again.
    due_runs := array(
        select run_id from unnest(due_runs) with ordinality d (run_id, position)
        where (
            select status = 'completed' and finished_at + retention <= now()
            from pgflowq.runs where run_id = d.run_id
        )
        group by run_id order by min(position)
    );
    select d.examined, d.deleted into examined, deleted
    from pgflowq.delete_runs(due_runs, now(), false, task_budget) d;
    goes_on := goes_on or examined < cardinality(due_runs);

    -- The runs beyond the budget are next. One that was locked, or in which something has yet to
    -- end, is tried again later.
    insert into pgflowq.pending_deletions (due_at, run_ids)
    select case when position > examined then reached else now() + interval '1 minute' end,
        array_agg(run_id)
    from unnest(due_runs) with ordinality d (run_id, position)
    where exists (select from pgflowq.runs where run_id = d.run_id offset 0)
    group by position > examined, position / 100;
end
$$;
