-- A call of the released start_runs that has waited for a migration goes on with its old body, which tries
-- this short cut first. False sends it on to create_runs.
create or replace function pgflowq.start_lone_tasks(runs jsonb, version integer)
returns boolean
language sql as 'select false';
