-- A start that was waiting for the upgrade to schema 7 goes on with the statements that it began
-- with, which insert into what is a view by then. This trigger passes their rows on to the table.
create or replace function pgflowq.insert_into_step_states()
returns trigger
language plpgsql as $$
begin
    insert into pgflowq.run_steps (run_id, step_id, status, remaining_deps, started_at, started_event)
    values (
        new.run_id, new.step_id, coalesce(new.status, 'created'), new.remaining_deps,
        new.started_at, new.started_event
    );
    return new;
end
$$;
