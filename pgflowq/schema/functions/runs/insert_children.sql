-- insert_runs for what child_of has made, of one version.
create or replace function pgflowq.insert_children(children pgflowq.new_run[])
returns pgflowq.step_ref[]
language plpgsql as $$
declare
    step pgflowq.steps;
begin
    select * into strict step from pgflowq.steps where version_id = (children[1]).version_id limit 1;
    if step.run_keys is not null then
        children := pgflowq.with_key_fields(children, step.run_keys);
    end if;
    return pgflowq.insert_runs(children, step);
end
$$;
