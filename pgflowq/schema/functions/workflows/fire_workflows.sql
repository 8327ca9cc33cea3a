-- Fires a tick of each of several workflows in one transaction, and returns a row for each, in order.
-- Each object of `ticks` has the arguments of fire_workflow.
--
-- It gives up on any lock that it would have to wait long for, since it holds other workflows' rows
-- meanwhile. The caller then fires the ticks one at a time.
create or replace function pgflowq.fire_workflows(ticks jsonb)
returns table (outcome text, run_id uuid, reason text, look_again_in double precision)
language plpgsql security definer set lock_timeout = '250ms' as $$
begin
    return query
    select fired.*
    from jsonb_to_recordset(ticks) as t (
            workflow text, seen_digest text, due_at timestamptz, tick timestamptz,
            next_at timestamptz, run text, refusal text
        ),
        pgflowq.fire_workflow(
            t.workflow, t.seen_digest, t.due_at, t.tick, t.next_at, t.run::jsonb, t.refusal
        ) fired;
end
$$;
