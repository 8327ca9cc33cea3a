-- Records a batch of reports, across runs. Returns what became of the tasks that did not
-- complete, for the worker's log. A report with a stale token changes nothing.
create or replace function pgflowq.settle_tasks(batch jsonb)
returns table (token bigint, status text, retry_in double precision)
language plpgsql security definer as $$
declare
    reports pgflowq.report[];
    run_ids uuid[];
    permit_tokens bigint[];
    incomplete pgflowq.settled_task[];
begin
    select array_agg(r), array_agg(r.run_id), array_agg(r.token) filter (where r.held_slot)
    into reports, run_ids, permit_tokens
    from jsonb_populate_recordset(null::pgflowq.report, batch) r;

    perform pgflowq.lock_runs(run_ids);
    incomplete := pgflowq.apply_reports(reports);
    if permit_tokens is not null then
        perform pgflowq.free_permits(permit_tokens);
    end if;
    if incomplete is not null then
        return query
        select s.token, s.status, greatest(extract(epoch from s.due_at - now()), 0)::float8
        from unnest(incomplete) s;
    end if;
end
$$;
