-- Saves a workflow that is not defined in any app's code. Any worker that has its flow fires it.
--
-- It may run in a caller's transaction, which can stay open for long. So it locks only its own row,
-- and holds up neither other schedules nor a starting worker.
create or replace function pgflowq.create_workflow(definition jsonb, replacing boolean)
returns void
language plpgsql security definer as $$
declare
    given pgflowq.workflows := jsonb_populate_record(null::pgflowq.workflows, definition);
    saved pgflowq.workflows;
begin
    if given.labels is not null then
        given.labels := pgflowq.checked_labels(given.labels);
        perform pgflowq.check_keys(array[
            jsonb_populate_record(null::pgflowq.new_run, jsonb_build_object('labels', given.labels))
        ]);
    end if;
    given.input := coalesce(given.input, 'null');
    given.version_id := null;
    given.defined_at := clock_timestamp();
    given.paused := false;
    given.held_by := '{}';
    given.app_flows := '{}';

    delete from pgflowq.workflows
    where workflow_name = given.workflow_name and retired_at is not null;
    loop  -- It goes round again if the row that was in the way has been deleted since.
        insert into pgflowq.workflows values (given.*) on conflict do nothing;
        exit when found;
        select * into saved from pgflowq.workflows where workflow_name = given.workflow_name
        for no key update;
        continue when not found;
        if saved.version_id is not null then
            raise exception 'Workflow "%" is defined in code.', given.workflow_name
                using errcode = 'PQ001', hint = 'Change it there, or choose another name.';
        elsif saved.digest = given.digest then
            return;
        elsif not replacing then
            raise exception 'There is a workflow "%" already.', given.workflow_name
                using errcode = 'PQ001', hint = 'Pass --replace, or choose another name.';
        end if;
        perform pgflowq.store_workflow(given);
        exit;
    end loop;

    -- Workers look every few seconds anyway, and commits that notify go one at a time.
    if given.next_fire_at < clock_timestamp() + interval '10s' then
        perform pgflowq.notify_at_commit('pgflowq_workflows');
    end if;
end
$$;
