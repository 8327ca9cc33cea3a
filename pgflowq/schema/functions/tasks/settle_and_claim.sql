-- settle_tasks and then claim_tasks, in one transaction, for reports of completions. The claim
-- waits for no lock, so it cannot deadlock while the runs' locks are held. It soon gives up on
-- a run that is locked, since its worker claims nothing else meanwhile.
create or replace function pgflowq.settle_and_claim(
    batch jsonb, worker uuid, queues text[], budget_of_step jsonb, budgets integer[],
    lease interval, own_commit text default null, pinned_only boolean default false,
    bookmarks jsonb default null, own_environment text default null
)
returns setof pgflowq.claim_row
language plpgsql security definer set lock_timeout = '100ms' as $$
begin
    if jsonb_array_length(batch) = 1 and cardinality(queues) = 1 then
        return query select * from pgflowq.advance_chain(
            jsonb_populate_record(null::pgflowq.report, batch -> 0),
            worker, queues[1], budget_of_step, budgets, lease, bookmarks -> queues[1]
        );
        if found then
            return;
        end if;
    end if;
    perform pgflowq.settle_tasks(batch);
    return query select * from pgflowq.claim_tasks(
        worker, queues, budget_of_step, budgets, lease, own_commit, pinned_only, bookmarks, own_environment
    );
end
$$;
