-- Registers the workflows that an app's code defines. During a deploy, old and new code both call
-- this, so what a caller may replace depends on what kind of caller it is:
--
--   starting   A starting worker has the newest code, so it replaces any definition.
--   running    A running worker restores its definition once no serving worker has another one.
--   client     A client does the same, but is not added to `held_by`, and leaves a retired
--              workflow retired.
--   release    A release's worker runs old code, so it only adds the workflows that are missing.
create or replace function pgflowq.declare_workflows(
    definitions jsonb, app_flows text[], caller_kind text, worker uuid
)
returns void
language plpgsql security definer as $$
declare
    given pgflowq.workflows;
    saved pgflowq.workflows;
    holders uuid[];
    has_changed boolean := false;
begin
    perform pgflowq.lock_workflows();
    for given in select * from jsonb_populate_recordset(null::pgflowq.workflows, definitions) loop
        select * into saved from pgflowq.workflows where workflow_name = given.workflow_name;
        continue when found and caller_kind = 'release'
            or saved.retired_at is not null and caller_kind = 'client'
            or saved.digest = given.digest and saved.retired_at is null
                and (caller_kind = 'client' or worker = any (saved.held_by));
        holders := pgflowq.serving_among(saved.held_by);
        if saved.digest <> given.digest then
            continue when caller_kind <> 'starting'
                and (holders <> '{}' or saved.version_id is null);
            if holders <> '{}' and not saved.app_flows && app_flows then
                raise exception 'Another app on this database has a workflow "%", for its flow "%".',
                    saved.workflow_name, saved.flow_name
                    using errcode = 'PQ001', hint = 'Give one of the two another name.';
            end if;
            holders := '{}';
        end if;
        given.app_flows := app_flows;
        given.held_by := case when caller_kind in ('starting', 'running')
            then holders || worker else holders
        end;
        perform pgflowq.store_workflow(given);
        has_changed := true;
    end loop;
    if has_changed then
        perform pgflowq.notify_at_commit('pgflowq_workflows');
    end if;
end
$$;
