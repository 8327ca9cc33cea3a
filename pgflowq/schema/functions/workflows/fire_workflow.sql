-- Fires one tick of a schedule and advances the schedule. Both happen in one transaction, so a tick
-- fires once even if a worker dies. The caller has read the definition `seen_digest`, due at
-- `due_at`. If another worker has fired or changed the workflow since, nothing happens.
--
-- The tick to fire is later than `due_at` if earlier ticks were missed, and null if all were. `run`
-- holds fields of pgflowq.new_run. A caller that cannot build the run gives a `refusal`. The result
-- is the firing that was recorded, or else the seconds to wait before trying again.
create or replace function pgflowq.fire_workflow(
    workflow text, seen_digest text, due_at timestamptz, tick timestamptz, next_at timestamptz,
    run jsonb, refusal text,
    out outcome text, out run_id uuid, out reason text, out look_again_in double precision
)
language plpgsql security definer as $$
#variable_conflict use_variable
declare
    kept_firings constant integer := 100;
    saved pgflowq.workflows;
    unfinished record;
begin
    -- A locked row means that another worker is firing this tick, so there is no need to wait.
    select * into saved from pgflowq.workflows w
    where w.workflow_name = workflow and w.digest = seen_digest and w.next_fire_at = due_at
        and not w.paused and w.retired_at is null
    for no key update skip locked;
    if not found then
        look_again_in := 0.05;
        return;
    end if;

    select r.run_id, coalesce(r.retried_at, r.started_at) as started_at into unfinished
    from pgflowq.incomplete_runs i,
        lateral (select * from pgflowq.runs where runs.run_id = i.run_id offset 0) r
    where i.workflow_name = workflow and i.status = 'started' and saved.overlap = 'skip'
    order by 2
    limit 1;
    if saved.catch_up = 'all' and unfinished.started_at > tick then
        -- That run began after this tick was due, so the tick waits instead of being skipped.
        look_again_in := least(
            extract(epoch from clock_timestamp() - unfinished.started_at) / 4, 5
        );
        return;
    end if;

    if tick is distinct from due_at then
        outcome := 'missed';
        reason := 'no worker fired it, or any tick from then until the next one listed';
        insert into pgflowq.firings (workflow_name, scheduled_for, outcome, reason)
        values (workflow, due_at, outcome, reason);
    end if;
    if tick is not null then
        if unfinished.run_id is not null then
            select 'skipped', unfinished.run_id, 'the previous run was still going'
            into outcome, run_id, reason;
        elsif refusal is not null then
            select 'refused', refusal into outcome, reason;
        else
            run := run || jsonb_build_object('labels', saved.labels);
            begin
                select 'started', (pgflowq.start_slots(run, array[tick], may_merge => true))[1], null
                into outcome, run_id, reason;
                if not pgflowq.is_run_of_tick(run_id, workflow, tick) then
                    outcome := 'skipped';
                    reason := 'unique_by or debounce answered it with an earlier run';
                end if;
            exception when sqlstate 'PQ002' then  -- A key in its input is too long.
                select 'refused', sqlerrm into outcome, reason;
            end;
        end if;
        insert into pgflowq.firings (workflow_name, scheduled_for, outcome, run_id, reason)
        values (workflow, tick, outcome, run_id, reason);
    end if;

    update pgflowq.workflows w set next_fire_at = next_at where w.workflow_name = workflow;
    -- Keep only the newest firings.
    delete from pgflowq.firings f
    where f.workflow_name = workflow and f.firing_id <= (
        select firing_id from pgflowq.firings where workflow_name = workflow
        order by firing_id desc offset kept_firings limit 1
    );
end
$$;
