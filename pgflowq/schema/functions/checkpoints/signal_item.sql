-- Answers the `ctx.wait_for` of one item of a map, where `signal` would answer every item. Nothing is kept
-- for the others. Returns false if the item is not waiting for that name.
create or replace function pgflowq.signal_item(run uuid, step text, item integer, signal_name text, payload jsonb)
returns boolean
language plpgsql security definer as $$
declare
    locked constant pgflowq.runs := pgflowq.locked_run(run);
    map constant integer := (
        select step_id from pgflowq.steps where version_id = locked.version_id and step_name = step
    );
begin
    perform pgflowq.check_payload(payload, 'The signal');
    update pgflowq.checkpoints set status = 'completed', finished_at = clock_timestamp(), value = payload
    where run_id = run and step_id = map and task_index = item and name = signal_name
        and kind = 'signal' and status = 'started';
    if not found then
        return false;
    end if;
    perform pgflowq.wake_tasks(array[(run, map, item)::pgflowq.task_ref]);
    return true;
end
$$;
