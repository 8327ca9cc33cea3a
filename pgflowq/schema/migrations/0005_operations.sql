-- How far the workers' pass over old runs has come, and when the next pass is due.
create table pgflowq.retention_pass (
    only_row boolean primary key default true check (only_row),
    reached uuid,
    rested_since timestamptz not null default '-infinity'
);
insert into pgflowq.retention_pass default values;

create table pgflowq.telemetry (
    only_row boolean primary key default true check (only_row),
    -- Null sends nothing.
    url text check (url ~* '^https?://')
);
insert into pgflowq.telemetry default values;

-- A report is written here before it is sent, so none can leave unrecorded.
create table pgflowq.telemetry_reports (
    report_id bigint generated always as identity primary key,
    sent_at timestamptz not null default now(),
    url text not null,
    document json not null,
    -- Null until the receiver has answered or failed to.
    outcome text
);

comment on column pgflowq.settings.max_payload_bytes is 'The largest input or output, as JSON';
comment on column pgflowq.settings.max_joined_bytes is 'The largest joined output of a map or a run';
comment on column pgflowq.settings.max_nesting is 'The deepest nesting of a value';
comment on column pgflowq.settings.max_map_width is 'The most items in a map';
comment on column pgflowq.settings.max_steps is 'The most steps in a flow';
comment on column pgflowq.settings.max_error_length is 'The characters kept of an error or traceback';
comment on column pgflowq.settings.retention is 'How long finished runs are kept';
