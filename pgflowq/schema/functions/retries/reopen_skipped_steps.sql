-- Makes runs look as if they had been cancelled at the steps of steps_skipped_for_failing, for reset_runs to
-- take up. Those steps keep what they have completed. The steps after them lose all of it, since their
-- inputs will change.
create or replace function pgflowq.reopen_skipped_steps(run_ids uuid[], skipped pgflowq.step_ref[])
returns void
language plpgsql as $$
declare
    own constant pgflowq.step_ref[] := array(
        select s from unnest(skipped) s where (s.run_id in (select unnest(run_ids))) is true
    );
    dependents constant pgflowq.step_ref[] := array(
        with recursive later (run_id, step_id, is_dependent) as (
            select run_id, step_id, false from unnest(own)
            union
            select l.run_id, unnest(d.sole_dependents || d.shared_dependents), true
            from later l, lateral (select * from pgflowq.steps where step_id = l.step_id offset 0) d
        )
        select (run_id, step_id)::pgflowq.step_ref from later where is_dependent
    );
    subflows uuid[];
begin
    perform pgflowq.keep_events(array(select distinct run_id from unnest(own)), own || dependents);
    perform pgflowq.forget_checkpoints(array(
        select (t.run_id, t.step_id, t.task_index)::pgflowq.task_ref from unnest(dependents) s, lateral (
            select run_id, step_id, task_index from pgflowq.checkpoints
            where run_id = s.run_id and step_id = s.step_id
            union
            select run_id, step_id, task_index from pgflowq.stream_items
            where run_id = s.run_id and step_id = s.step_id
        ) t
    ));
    delete from pgflowq.run_tasks t using unnest(dependents) s
    where t.run_id = any (array[s.run_id]) and t.step_id = s.step_id;
    delete from pgflowq.item_packs p using unnest(dependents) s
    where p.run_id = any (array[s.run_id]) and p.step_id = s.step_id;
    -- A map's numbers may come to stand for other items, which must not inherit these errors.
    delete from pgflowq.failed_attempts a using unnest(dependents) s
    where a.run_id = any (array[s.run_id]) and a.step_id = s.step_id
        and (select kind from pgflowq.steps where step_id = s.step_id) = 'map';
    perform pgflowq.unpack_items(own);

    with reopened as (
        update pgflowq.run_tasks t set status = 'cancelled', output = null
        from unnest(own) s
        where t.run_id = any (array[s.run_id]) and t.step_id = s.step_id
            and (t.child_run_id in (select run_id from unnest(skipped))) is true
        returning t.child_run_id
    )
    select array_agg(child_run_id) into subflows from reopened;
    update pgflowq.run_steps t
    set status = 'cancelled', skip_reason = null, message_id = null, worker_id = null, claimed_at = null
    from (select distinct * from unnest(own || dependents)) s
    where t.run_id = any (array[s.run_id]) and t.step_id = s.step_id;
    update pgflowq.runs set status = 'cancelled', output = null
    where run_id = any (array(select run_id from unnest(own))) and status = 'completed';

    if subflows is not null then
        perform pgflowq.reopen_skipped_steps(subflows, skipped);
    end if;
end
$$;
