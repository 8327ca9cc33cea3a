-- Stores the steps of other versions to which a worker's code gives other limits. `changes` has the
-- `own_step_ids` of each, under its id.
create or replace function pgflowq.record_changed_limits(worker uuid, changes jsonb)
returns void
language plpgsql as $$
begin
    with recorded as (
        insert into pgflowq.changed_limits (step_id, worker_id, own_step_ids)
        select key::integer, worker, value from jsonb_each(changes)
        on conflict do nothing
        returning step_id, own_step_ids
    )
    -- The tasks stay in their own version's queue, which may have had no keyed lanes so far.
    update pgflowq.queues set has_turns = true
    where not has_turns and queue_name = any (array(
        select (select queue_name from pgflowq.steps where step_id = r.step_id)
        from recorded r, jsonb_each(r.own_step_ids) own
        where (select lane_keys from pgflowq.steps where step_id = own.value::integer) is not null
    ));
end
$$;
