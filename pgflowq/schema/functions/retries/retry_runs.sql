-- Takes up runs where they stopped. Returns a refusal for each that it has left as it was.
--
-- `options` may have `force`, `ask_again` and `skipped`, as `Run.retry` describes them, and `versions` for
-- move_to_versions.
create or replace function pgflowq.retry_runs(run_ids uuid[], options jsonb default '{}')
returns setof pgflowq.refusal
language plpgsql security definer as $$
declare
    to_redo pgflowq.step_ref[] := '{}';
    refusals pgflowq.refusal[];
    keys record;
begin
    perform pgflowq.lock_runs(run_ids);
    if options @> '{"skipped": true}' then
        to_redo := pgflowq.steps_skipped_for_failing(run_ids);
    end if;
    refusals := array(
        select refusal from pgflowq.runs r, lateral pgflowq.obstacle_to_retry(
            r, options @> '{"force": true}',
            case when options @> '{"skipped": true}' then r.run_id in (select run_id from unnest(to_redo)) end
        ) refusal
        where r.run_id = any (run_ids) and refusal.message is not null
    );
    run_ids := array(
        select run_id from pgflowq.runs where run_id = any (run_ids) except select run_id from unnest(refusals)
    );
    keys := pgflowq.rejoin_keys(run_ids);
    refusals := refusals || keys.refusals;
    run_ids := array(select unnest(run_ids) except select run_id from unnest(refusals));
    return query select * from unnest(refusals);
    if run_ids = '{}' then
        return;
    end if;

    perform pgflowq.forget_signals(run_ids, options @> '{"ask_again": true}');
    if to_redo <> '{}' then
        perform pgflowq.reopen_skipped_steps(run_ids, to_redo);
    end if;
    if options ? 'versions' then
        perform pgflowq.move_to_versions(run_ids, options -> 'versions');
    end if;
    delete from pgflowq.expiring_runs where run_id = any (run_ids);
    perform pgflowq.reset_runs(run_ids);
    perform pgflowq.resume_runs(array(select unnest(run_ids) except select unnest(keys.pending)));
    perform pgflowq.notify_at_commit('pgflowq_runs');
end
$$;
