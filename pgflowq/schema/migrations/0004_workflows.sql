-- A version that an environment's overrides have made of another. Only that environment starts it.
alter table pgflowq.flow_versions
    add column environment text generated always as (graph ->> 'environment') stored;

-- Releases. Their rows never change.

create table pgflowq.releases (
    release_id bigint generated always as identity primary key,
    git_commit text not null check (git_commit ~ '^[0-9a-f]{4,64}$'),
    git_branch text,
    environment text,
    step_count integer not null,
    cut_at timestamptz not null default clock_timestamp()
);
create index on pgflowq.releases (git_commit);

create table pgflowq.release_flows (
    release_id bigint not null references pgflowq.releases,
    flow_name text not null,
    version_id integer not null references pgflowq.flow_versions,
    primary key (release_id, flow_name)
);
create index on pgflowq.release_flows (flow_name, release_id);

create table pgflowq.workflows (
    workflow_name text primary key,
    flow_name text not null,
    -- The flow as the defining code has it. Null for a workflow that was created at run time.
    version_id integer references pgflowq.flow_versions,
    input jsonb not null,
    selection jsonb not null,
    environment text,
    release text check (release ~ '^(latest|[0-9]{1,18})$'),
    cron text,
    timezone text not null,
    every_seconds double precision check (every_seconds > 0),
    overlap text not null check (overlap in ('skip', 'allow')),
    catch_up text not null check (catch_up in ('one', 'none', 'all')),
    -- A hash of the columns above, which are the definition.
    digest text not null,
    defined_at timestamptz not null,

    paused boolean not null,
    next_fire_at timestamptz,
    -- The workers whose code has this very definition. No others fire it.
    held_by uuid[] not null,
    -- The flows of the defining app. Apps have no names: two that share a flow count as one.
    app_flows text[] not null,
    -- When it was found to be gone from the code. It is kept a while, for the sake of a rollback.
    retired_at timestamptz,
    constraint one_recurrence check (cron is null or every_seconds is null),
    constraint schedules_have_a_next_firing
        check ((next_fire_at is null) = (cron is null and every_seconds is null))
) with (fillfactor = 50);

-- What became of each workflow's latest slots.
create table pgflowq.firings (
    workflow_name text not null references pgflowq.workflows on delete cascade,
    firing_id bigint generated always as identity,
    scheduled_for timestamptz not null,
    fired_at timestamptz not null default clock_timestamp(),
    outcome text not null check (outcome in ('started', 'skipped', 'missed', 'refused')),
    -- The run that was started, or the one that was in the way.
    run_id uuid,
    reason text,
    primary key (workflow_name, firing_id),
    constraint slots_without_runs_say_why check ((outcome = 'started') = (reason is null))
);

create index runs_going_by_workflow on pgflowq.runs (workflow_name, started_at)
    where workflow_name is not null and status = 'started';
