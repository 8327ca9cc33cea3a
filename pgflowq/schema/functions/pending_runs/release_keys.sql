-- Frees the keys of those of these outermost runs that have ended, and lets the next run of each lane go.
--
-- A run keeps the front of its lane while a failure handler, an uninterruptible handler or a child run
-- anywhere in it has yet to end. So whatever ends one of those calls this again. A pending run
-- that has a failure handler keeps its place, since that handler must not run beside an earlier run.
create or replace function pgflowq.release_keys(root_ids uuid[])
returns void
language plpgsql as $$
declare
    changed pgflowq.keyed_runs[];
begin
    with ended as materialized (
        select k.run_id, k.lane is not null and (
            exists (
                select from pgflowq.stopped_runs_with_tasks s
                where coalesce(s.root_run_id, s.run_id) = k.run_id and exists (
                    select from pgflowq.run_tasks where run_id = s.run_id and finished_at is null offset 0
                )
                offset 0
            )
            or exists (select from pgflowq.runs where root_run_id = k.run_id and finished_at is null offset 0)
            or k.place > 0 and exists (
                select from pgflowq.steps
                where version_id = (select version_id from pgflowq.runs where run_id = k.run_id) and kind = 'failure'
                offset 0
            )
        ) as is_at_work
        from pgflowq.keyed_runs k
        where k.run_id = any (root_ids)
            and not exists (select from pgflowq.runs where run_id = k.run_id and finished_at is null offset 0)
    ),
    kept as (
        update pgflowq.keyed_runs k set unique_key = null, due_at = null
        from ended e where k.run_id = any (array[e.run_id]) and e.is_at_work
        returning k
    ),
    gone as (
        delete from pgflowq.keyed_runs k using ended e
        where k.run_id = any (array[e.run_id]) and not e.is_at_work
        returning k
    )
    select array_agg(k) into changed from (select k from gone union all select k from kept where (k).place > 0) each_run;
    if changed is not null then
        perform pgflowq.add_run_turns(changed);
    end if;
end
$$;
