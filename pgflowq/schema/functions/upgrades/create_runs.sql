-- A start that was waiting for the upgrade from schema 5 finishes the body of the start_runs that it
-- began with, which calls this.
create or replace function pgflowq.create_runs(new_runs pgflowq.new_run[])
returns void
language plpgsql as $$
begin
    perform pgflowq.advance_runs(ready => pgflowq.insert_runs(new_runs, d), are_new => true)
    from (select d from pgflowq.steps d where version_id = (new_runs[1]).version_id limit 1) any_step;
end
$$;
