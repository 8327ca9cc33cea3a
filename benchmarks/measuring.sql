-- name: open_transactions
-- A long poll, as kombu's pgmq:// makes, is nearly always running, and ends by itself.
select from pg_stat_activity
where datname = current_database() and pid <> pg_backend_pid()
    and (state = 'idle in transaction' or state = 'active' and wait_event_type = 'Client')
