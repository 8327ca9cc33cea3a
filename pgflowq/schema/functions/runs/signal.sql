-- Gives a waiting step or handler its payload, or keeps it until the wait starts. The first signal wins:
-- any other, or one for a step that has ended, changes nothing and returns false.
create or replace function pgflowq.signal(run_id uuid, step_name text, payload jsonb default null)
returns boolean
language plpgsql security definer as $$
declare
    run pgflowq.runs := pgflowq.locked_run(run_id);
    waiting_step integer;
    step_status text;
    is_new boolean;
begin
    payload := coalesce(payload, 'null');
    perform pgflowq.check_payload(payload, 'The signal');
    select d.step_id into waiting_step
    from pgflowq.steps d
    where d.version_id = run.version_id and d.step_name = signal.step_name and d.kind = 'wait';
    if not found then
        is_new := pgflowq.signal_handlers(run, step_name, payload);
        if is_new is not null then
            return is_new;
        end if;
        raise exception 'Flow "%" does not wait for "%".', run.flow_name, step_name
            using errcode = 'PQ001', hint = format('It waits for: %s.', coalesce((
                select string_agg(d.step_name, ', ' order by d.position) from pgflowq.steps d
                where d.version_id = run.version_id and d.kind = 'wait'
            ), 'nothing'));
    end if;

    select s.status into step_status
    from pgflowq.run_steps s where s.run_id = run.run_id and s.step_id = waiting_step;
    if step_status not in ('created', 'started') then
        return false;
    end if;
    insert into pgflowq.signals values (run.run_id, waiting_step, payload) on conflict do nothing;
    if not found then
        return false;
    end if;
    perform pgflowq.outdate_snapshots(array[run.run_id]);
    if step_status = 'started' then
        perform pgflowq.advance_runs(array[
            (run.run_id, waiting_step, 'completed', payload, null, null, null, false)
            ::pgflowq.step_ending
        ]);
    end if;
    return true;
end
$$;
