-- name: copy_a_run
-- Gives a database at schema 5 a history: copies of one finished run, a tenth of a second apart.
with copies as materialized (
    select overlay(
        gen_random_uuid()::text
        placing left(pgflowq.first_run_id_at(now() - age * interval '0.1s')::text, 13) from 1
    )::uuid as run_id
    from generate_series(%(count)s + 600, 601, -1) age
),
runs as (
    insert into pgflowq.runs (
        run_id, flow_name, version_id, status, remaining_steps, priority, finished_at, ended_event,
        input, output, error
    )
    select c.run_id, flow_name, version_id, status, remaining_steps, priority, finished_at,
        ended_event, input, output, error
    from copies c, pgflowq.runs r where r.run_id = %(run_id)s
),
steps as (
    insert into pgflowq.step_states (
        run_id, step_id, flow_name, step_name, status, is_leaf, remaining_deps, started_at,
        finished_at, started_event, ended_event, output, skip_reason
    )
    select c.run_id, step_id, flow_name, step_name, status, is_leaf, remaining_deps, started_at,
        finished_at, started_event, ended_event, output, skip_reason
    from copies c, pgflowq.step_states s where s.run_id = %(run_id)s
)
insert into pgflowq.step_tasks (
    run_id, step_id, task_index, flow_name, step_name, status, attempts, token, queue_name,
    message_id, lane, worker_id, started_at, finished_at, output
)
select c.run_id, step_id, task_index, flow_name, step_name, status, attempts, token, queue_name,
    message_id, lane, worker_id, started_at, finished_at, output
from copies c, pgflowq.step_tasks t where t.run_id = %(run_id)s;

-- name: rows_touched
-- What this transaction has read and written of the tables that grow with the history.
select sum(seq_tup_read + idx_tup_fetch + n_tup_ins + n_tup_upd + n_tup_del)
from pg_stat_xact_user_tables
where schemaname = 'pgflowq'
    and relname in ('runs', 'step_states', 'step_tasks', 'run_steps', 'run_tasks');

-- name: copy_rows
-- Copies a run's rows of one table, for runs that started long ago.
insert into pgflowq.{table}
select copy.* from pgflowq.{table} t, generate_series(1, %(count)s) number,
    jsonb_populate_record(t, jsonb_build_object(
        'run_id', lpad(to_hex(number), 12, '0') || right(replace(t.run_id::text, '-', ''), 20),
        'idempotency_key', null
    )) copy
where t.run_id = %(run_id)s;

-- name: tables_of_runs
select relname from pg_class c join pg_attribute on attrelid = c.oid
where relnamespace = 'pgflowq'::regnamespace and relkind = 'r' and attname = 'run_id'
    and relname not in ('firings', 'message_audit');

-- name: all_rows_touched
select sum(
    pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_inserted(oid)
        + pg_stat_get_xact_tuples_updated(oid) + pg_stat_get_xact_tuples_deleted(oid)
)
from unnest(%s::oid[]) oid;

-- name: tables_and_indexes
select array_agg(oid) from pg_class where relnamespace = 'pgflowq'::regnamespace and relkind in ('r', 'i');
