-- The engine's loop. It starts the steps that are ready and records those that have ended, which
-- makes others ready or ends them in turn, until only handlers can move the runs further.
-- The caller holds the runs' locks.
create or replace function pgflowq.advance_runs(
    endings pgflowq.step_ending[] default '{}', ready pgflowq.step_ref[] default '{}'
)
returns void
language plpgsql as $$
declare
    ended pgflowq.ended_step[];
begin
    loop
        if cardinality(ready) > 0 then
            endings := endings || pgflowq.start_steps(ready);
        end if;
        exit when cardinality(endings) = 0;
        if pg_column_size(endings) >= 65536 then
            endings := pgflowq.check_leaf_sizes(endings);
        end if;
        ended := pgflowq.end_steps(endings);
        perform pgflowq.complete_runs(ended);
        select * into ready, endings from pgflowq.release_dependents(ended);
    end loop;
    if ended is not null then
        perform pg_notify('pgflowq_steps', '');
    end if;
end
$$;
