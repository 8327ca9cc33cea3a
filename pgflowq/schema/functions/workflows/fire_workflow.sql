-- Deals with one slot and advances the schedule, in one transaction, so that a slot is fired once
-- whichever worker dies. The caller has read the workflow as `seen_digest`, due at `due_at`, and
-- nothing happens if a rival got there first.
--
-- `slot` is later than `due_at` when the slots between were missed, and null when all were.
-- `run` has fields of pgflowq.new_run, unless the caller has a `refusal` instead.
-- It returns what it recorded, or else in how many seconds to look again.
create or replace function pgflowq.fire_workflow(
    workflow text, seen_digest text, due_at timestamptz, slot timestamptz, next_at timestamptz,
    run jsonb, refusal text,
    out outcome text, out run_id uuid, out reason text, out look_again_in double precision
)
language plpgsql security definer as $$
#variable_conflict use_variable
declare
    kept_firings constant integer := 100;
    saved pgflowq.workflows;
    going record;
begin
    select * into saved from pgflowq.workflows w
    where w.workflow_name = workflow and w.digest = seen_digest and w.next_fire_at = due_at
        and not w.paused and w.retired_at is null
    for no key update skip locked;
    if not found then
        look_again_in := 0.05;
        return;
    end if;

    select r.run_id, coalesce(r.retried_at, r.started_at) as started_at into going
    from pgflowq.runs r
    where r.workflow_name = workflow and r.status = 'started' and saved.overlap = 'skip'
    order by 2
    limit 1;
    if saved.catch_up = 'all' and going.started_at > slot then
        -- That run did not keep the slot from firing on time, so the slot waits for its turn.
        look_again_in := least(extract(epoch from clock_timestamp() - going.started_at) / 4, 5);
        return;
    end if;

    if slot is distinct from due_at then
        outcome := 'missed';
        reason := 'no worker fired it, or any slot from then until the next one listed';
        insert into pgflowq.firings (workflow_name, scheduled_for, outcome, reason)
        values (workflow, due_at, outcome, reason);
    end if;
    if slot is not null then
        if going.run_id is not null then
            select 'skipped', going.run_id, 'the previous run was still going'
            into outcome, run_id, reason;
        elsif refusal is not null then
            select 'refused', refusal into outcome, reason;
        else
            select 'started', (pgflowq.start_slots(run, array[slot]))[1], null
            into outcome, run_id, reason;
        end if;
        insert into pgflowq.firings (workflow_name, scheduled_for, outcome, run_id, reason)
        values (workflow, slot, outcome, run_id, reason);
    end if;

    update pgflowq.workflows w set next_fire_at = next_at where w.workflow_name = workflow;
    delete from pgflowq.firings f
    where f.workflow_name = workflow and f.firing_id <= (
        select firing_id from pgflowq.firings where workflow_name = workflow
        order by firing_id desc offset kept_firings limit 1
    );
end
$$;
