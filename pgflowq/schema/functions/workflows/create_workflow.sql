-- Saves a workflow that is not defined in any app's code. Any worker that has its flow fires it.
create or replace function pgflowq.create_workflow(definition jsonb, replacing boolean)
returns void
language plpgsql security definer as $$
declare
    given pgflowq.workflows := jsonb_populate_record(null::pgflowq.workflows, definition);
    saved pgflowq.workflows;
begin
    perform pgflowq.lock_workflows();
    delete from pgflowq.workflows
    where workflow_name = given.workflow_name and retired_at is not null;
    select * into saved from pgflowq.workflows where workflow_name = given.workflow_name;
    if saved.version_id is not null then
        raise exception 'Workflow "%" is defined in code.', given.workflow_name
            using errcode = 'PQ001', hint = 'Change it there, or choose another name.';
    elsif saved.digest <> given.digest and not replacing then
        raise exception 'There is a workflow "%" already.', given.workflow_name
            using errcode = 'PQ001', hint = 'Pass --replace, or choose another name.';
    end if;
    given.held_by := '{}';
    given.app_flows := '{}';
    perform pgflowq.store_workflow(given);
    perform pgflowq.notify_at_commit('pgflowq_workflows');
end
$$;
