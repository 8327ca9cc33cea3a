-- name: start
-- It returns no row, and starts nothing, if the database no longer has the version.
select pgflowq.start_runs(%s::jsonb, %s::jsonb || jsonb_build_object('version_id', version_id))::text
from pgflowq.flow_versions where version_id = %s and registered_at = %s;

-- name: start_version
select pgflowq.start_runs(%s::jsonb, %s::jsonb)::text;

-- name: end_if_abandoned
-- The next try has the same ids, and would wait for a transaction that a proxy keeps open.
set local idle_in_transaction_session_timeout = '1min';
