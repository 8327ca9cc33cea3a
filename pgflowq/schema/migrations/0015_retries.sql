-- Attempts that count from the last checkpoint, and the cause of a failure in a column.

-- How many of its `attempts` came before its latest checkpoint, and so do not count against `max_attempts`.
alter table pgflowq.run_tasks add column forgiven_attempts integer not null default 0;

-- What did not fit the handler's annotations: `input`, `item`, or `outputs.NAME` for a dependency's output.
alter table pgflowq.failed_attempts add column misfits text[];

-- `due_at` takes the place of `delay` if the handler has named a time.
alter type pgflowq.report add attribute misfits text[], add attribute due_at timestamptz;

-- The name that each step has in this version, by each of its aliases. They are no part of its digest.
alter table pgflowq.flow_versions add column step_aliases jsonb not null default '{}';
