-- Records the idempotency keys of starts, unless earlier starts have them. Returns for each start, in order,
-- the run that has its key, which is its own if the key was free.
--
-- It waits for any transaction that has taken one of the keys.
create or replace function pgflowq.take_idempotency_keys(starts pgflowq.new_run[], key_scope pgflowq.key_scope)
returns uuid[]
language plpgsql as $$
declare
    is_tick constant boolean := (starts[1]).scheduled_for is not null;
    own_environment constant text := case when is_tick then '' else coalesce((starts[1]).environment, '') end;
    run_by_key jsonb := '{}';
    wanted text[];
begin
    loop
        with first_start as materialized (
            select distinct on (s.idempotency_key) s.idempotency_key collate "C" as key, s.run_id, coalesce(
                (
                    select k.run_id from pgflowq.idempotency_keys k,
                        lateral (select flow_name from pgflowq.runs where run_id = k.run_id offset 0) r
                    where k.key = s.idempotency_key collate "C" and k.environment = own_environment
                        -- The run's flow may have had another scope at the time.
                        and (k.scope = key_scope.name or r.flow_name = any (key_scope.flow_names))
                    limit 1
                ),
                (
                    -- This names nothing but the key's index, so that no plan can walk the flow's runs.
                    select run_id from pgflowq.runs
                    where idempotency_key = s.idempotency_key and flow_name collate "C" = any (key_scope.flow_names)
                        and (is_tick or coalesce(environment, '') = own_environment)
                    limit 1
                )
            ) as earlier_run_id
            from unnest(starts) with ordinality s
            where not run_by_key ? s.idempotency_key
            order by s.idempotency_key, s.ordinality
        ),
        -- In order of key, so that two batches cannot deadlock.
        taken as (
            insert into pgflowq.idempotency_keys (key, environment, scope, run_id)
            select key, own_environment, key_scope.name, run_id from first_start
            where earlier_run_id is null order by key
            on conflict do nothing
            returning key, run_id
        )
        select run_by_key || coalesce(jsonb_object_agg(key, run_id), '{}') into run_by_key
        from (select key, earlier_run_id from first_start where earlier_run_id is not null union all table taken)
            as known (key, run_id);

        wanted := array(select idempotency_key from unnest(starts) where not run_by_key ? idempotency_key);
        exit when wanted = '{}';
        -- Another transaction has just taken these. Or one's run was deleted while the start that it had
        -- answered was still to commit.
        delete from pgflowq.idempotency_keys k
        where key = any (wanted) and environment = own_environment and scope = key_scope.name
            and not exists (select from pgflowq.runs where run_id = k.run_id offset 0);
    end loop;
    return array(select (run_by_key ->> idempotency_key)::uuid from unnest(starts));
end
$$;
