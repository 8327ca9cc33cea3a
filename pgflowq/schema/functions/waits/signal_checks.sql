-- What Python needs to know in order to check a signal's name and payload before it sends them.

-- The names of a run's steps that wait, and of the signals that its handlers have stopped for. There are none if a handler
-- has already waited for `signal_name`.
create or replace function pgflowq.awaited_signals(run uuid, signal_name text)
returns setof text
language plpgsql security definer as $$
begin
    if exists (select from checkpoints where run_id = run and name = signal_name collate "C" and kind = 'signal') then
        return;
    end if;
    return query
    select step_name::text from runs join steps d using (version_id) where run_id = run and d.kind = 'wait'
    union
    select w.name
    from (select distinct step_id from waits where run_id = run and kind = 'signal' and not is_step) s,
        open_waits(run, s.step_id, 100) w
    where w.kind = 'signal';
end
$$;

-- A row for each version that may serve a run, the newest first, with the schemas of those steps that are certain to take
-- a wait step's payload. There is none if the signal comes too late.
create or replace function pgflowq.signal_schemas(run uuid, signal_name text, payload jsonb)
returns setof jsonb
language plpgsql stable security definer as $$
declare
    outputs constant jsonb := jsonb_build_object(signal_name, payload);
    ended constant text[] := array(
        select step_name from run_steps s, lateral (select step_name from steps where step_id = s.step_id offset 0) d
        where run_id = run and finished_at is not null
    );
begin
    return query
    select (
        select coalesce(jsonb_object_agg(d.step_name, taker.schemas), '{}')
        from jsonb_each(spec -> 'payload_schemas') as taker (step_name, schemas)
            join steps d on d.version_id = v.version_id and d.step_name = taker.step_name
        where d.step_name <> all (ended) and (r.selected_steps is null or d.step_name = any (r.selected_steps))
            and (d.if_pattern is null or outputs @> d.if_pattern)
            and (d.if_not_pattern is null or d.if_not_pattern - signal_name = '{}' and not outputs @> d.if_not_pattern)
    )
    from runs r join flow_versions v on v.flow_name = r.flow_name, jsonb_array_elements(v.graph -> 'steps') spec
    where r.run_id = run and signal_name <> all (ended)
        and exists (select from steps where version_id = r.version_id and step_name = signal_name)
        and (v.version_id >= r.version_id or v.version_id in (select unnest(version_ids) from worker_states where is_live))
        and spec ->> 'name' = signal_name and spec ->> 'kind' = 'wait'
    order by v.version_id desc;
end
$$;
