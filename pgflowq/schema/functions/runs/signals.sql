-- Steps that wait for a signal.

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

-- Sets the deadlines of steps that wait for a signal, and ends those whose signal came early.
create or replace function pgflowq.start_waits(waits pgflowq.step_ref[])
returns pgflowq.step_ending[]
language plpgsql as $$
begin
    perform pgflowq.outdate_snapshots(array(select run_id from unnest(waits)));
    update pgflowq.run_steps s
    set expires_at = clock_timestamp()
        + (select timeout from pgflowq.steps where step_id = s.step_id) * interval '1s'
    from unnest(waits) w
    where s.run_id = any (array[w.run_id]) and s.step_id = w.step_id;

    return array(
        select (w.run_id, w.step_id, 'completed', early.payload, null, null, null, false)
            ::pgflowq.step_ending
        from unnest(waits) w, lateral (
            select payload from pgflowq.signals
            where run_id = w.run_id and step_id = w.step_id offset 0
        ) early
    );
end
$$;

-- Ends a batch of the steps whose signal did not come in time, and returns how many. It passes
-- over runs that stay locked, however many of them are first in line.
create or replace function pgflowq.expire_waits()
returns integer
language plpgsql security definer as $$
declare
    overdue pgflowq.step_ref[];
    run_ids uuid[];
    locked uuid[];
    passed_over uuid[] := '{}';
begin
    loop
        select array_agg((run_id, step_id)::pgflowq.step_ref), array_agg(run_id)
        into overdue, run_ids
        from (
            select run_id, step_id from pgflowq.run_steps
            where expires_at <= now() and run_id <> all (passed_over)
            order by expires_at limit 500
        ) first_in_line;
        if overdue is null then
            return 0;
        end if;
        locked := pgflowq.try_lock_runs(run_ids);
        exit when cardinality(locked) > 0;
        passed_over := passed_over || run_ids;
    end loop;

    overdue := array(select w from unnest(overdue) w where w.run_id = any (locked));
    perform pgflowq.advance_runs(array(
        select pgflowq.ending_by_mode(
            w.run_id, w.step_id, d.when_exhausted, 'handler_failed',
            format('no signal came within %s s', d.timeout)
        )
        from unnest(overdue) w,
            lateral (select * from pgflowq.steps where step_id = w.step_id offset 0) d
        where now() >= (
            select expires_at from pgflowq.run_steps
            where run_id = w.run_id and step_id = w.step_id
        )
    ));
    return cardinality(overdue);
end
$$;
