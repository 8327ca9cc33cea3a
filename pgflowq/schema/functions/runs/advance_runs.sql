-- The engine's loop. It starts the steps that are ready and records those that have ended, which
-- makes others ready or ends them in turn, until only handlers can move the runs further.
-- Subflows begin and end within the same loop, so their depth takes no room on the server's stack.
-- `embedded` are completed tasks whose steps end with them. The caller holds the runs' locks.
create or replace function pgflowq.advance_runs(
    endings pgflowq.step_ending[] default '{}', ready pgflowq.step_ref[] default '{}',
    are_new boolean default false, embedded pgflowq.ended_claim[] default null
)
returns void
language plpgsql as $$
declare
    started record;
    ended pgflowq.ended_step[];
    ended_subflows uuid[];
begin
    loop
        while cardinality(ready) > 0 loop
            started := pgflowq.start_steps(ready);
            endings := endings || started.endings;
            ready := started.subflow_steps;
        end loop;
        exit when cardinality(endings) = 0 and embedded is null;
        if pg_column_size(endings) >= 65536 then
            endings := pgflowq.check_leaf_sizes(endings);
        end if;
        ended := pgflowq.end_steps(endings, embedded);
        embedded := null;
        ended_subflows := pgflowq.complete_runs(ended);
        select * into ready, endings from pgflowq.release_dependents(ended);
        if ended_subflows is not null then
            endings := endings || pgflowq.report_to_parents(ended_subflows);
        end if;
    end loop;
    -- Nobody can be following a run that has not been committed yet.
    if ended is not null and not are_new then
        perform pgflowq.notify_at_commit('pgflowq_steps');
    end if;
end
$$;
