-- The minute in which a run was started, going by its id.
create or replace function pgflowq.minute_of_run(run_id uuid)
returns timestamptz
language sql immutable
return to_timestamp(('x' || left(replace(run_id::text, '-', ''), 12))::bit(48)::bigint / 60000 * 60);
