-- `signal` for a name that is no step's. The caller holds the run's lock. Returns null if no handler of the
-- run can be waiting for it, now or later.
create or replace function pgflowq.signal_handlers(run pgflowq.runs, signal_name text, payload jsonb)
returns boolean
language plpgsql as $$
declare
    waits record;
begin
    select count(*), bool_or(status = 'started') as is_awaited,
        -- Other items of a map may yet come to wait.
        bool_or(status = 'failed' and (select kind from pgflowq.steps where step_id = c.step_id) <> 'map')
            as has_timed_out
    into waits
    from pgflowq.checkpoints c where run_id = run.run_id and name = signal_name and kind = 'signal';

    if waits.count = 0 and (
        length(signal_name) not between 1 and 200
        or exists (select from pgflowq.steps where version_id = run.version_id and step_name = signal_name)
        -- The code of a later version may serve the run.
        or not exists (
            select from pgflowq.flow_versions
            where flow_name = run.flow_name and version_id >= run.version_id
                and graph @? '$.steps[*].takes_context'
        )
    ) then
        return null;
    elsif waits.is_awaited is not true and (waits.has_timed_out or run.status <> 'started') then
        return false;
    end if;

    insert into pgflowq.checkpoint_signals values (run.run_id, signal_name, payload) on conflict do nothing;
    if not found then
        return false;
    end if;
    perform pgflowq.outdate_snapshots(array[run.run_id]);
    perform pgflowq.wake_tasks(pgflowq.deliver_signal(run.run_id, signal_name));
    return true;
end
$$;
