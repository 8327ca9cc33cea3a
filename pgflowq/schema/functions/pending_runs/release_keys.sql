-- Frees the keys of those of these outermost runs that have ended, and lets the next run of each lane go.
--
-- A run keeps the front of its lane while a failure handler, an uninterruptible handler or a child run
-- anywhere in it has yet to end. So whatever ends one of those calls this again.
create or replace function pgflowq.release_keys(root_ids uuid[])
returns void
language plpgsql as $$
declare
    released pgflowq.keyed_runs[];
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
        ) as is_at_work
        from pgflowq.keyed_runs k
        where k.run_id = any (root_ids)
            and not exists (select from pgflowq.runs where run_id = k.run_id and finished_at is null offset 0)
    ),
    kept as (
        update pgflowq.keyed_runs k set place = 0, unique_key = null
        from ended e where k.run_id = any (array[e.run_id]) and e.is_at_work
    ),
    gone as (
        delete from pgflowq.keyed_runs k using ended e
        where k.run_id = any (array[e.run_id]) and not e.is_at_work
        returning k
    )
    select array_agg(k) into released from gone;
    if released is not null then
        perform pgflowq.add_run_turns(released);
    end if;
end
$$;
