-- Registers the workflows in an app's code. Old and new code meet here during a deploy, so what a
-- caller may replace depends on its `standing`:
--
--   starting   A worker that starts has the newest code, and replaces any definition.
--   running    A worker takes back a definition once no serving worker holds another.
--   client     Likewise, but it holds nothing, and brings back nothing that was retired.
--   release    A worker of frozen code only adds what is missing.
create or replace function pgflowq.declare_workflows(
    definitions jsonb, app_flows text[], standing text, worker uuid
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
        continue when found and standing = 'release'
            or saved.retired_at is not null and standing = 'client'
            or saved.digest = given.digest and saved.retired_at is null
                and (standing = 'client' or worker = any (saved.held_by));
        holders := pgflowq.serving_among(saved.held_by);
        if saved.digest <> given.digest then
            continue when standing <> 'starting' and (holders <> '{}' or saved.version_id is null);
            if holders <> '{}' and not saved.app_flows && app_flows then
                raise exception 'Another app on this database has a workflow "%", for its flow "%".',
                    saved.workflow_name, saved.flow_name
                    using errcode = 'PQ001', hint = 'Give one of the two another name.';
            end if;
            holders := '{}';
        end if;
        given.app_flows := app_flows;
        given.held_by := case when standing in ('starting', 'running')
            then holders || worker else holders
        end;
        perform pgflowq.store_workflow(given);
        has_changed := true;
    end loop;
    if has_changed then
        perform pg_notify('pgflowq_workflows', '');
    end if;
end
$$;
