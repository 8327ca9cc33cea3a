create schema if not exists pgflowq;
-- Holds the functions that compile_queue writes.
create schema if not exists pgflowq_queues;

create table pgflowq.migrations (
    version integer primary key,
    name text not null,
    -- Code written for an earlier version than this refuses the database.
    oldest_client integer not null default 1,
    applied_at timestamptz not null default now()
);

create table pgflowq.settings (
    only_row boolean primary key default true check (only_row),
    -- jsonb ends at 256 MB and can take several times the room of its text.
    max_payload_bytes integer not null default 33554432
        check (max_payload_bytes between 1024 and 200000000),
    max_joined_bytes integer not null default 134217728
        check (max_joined_bytes between 1024 and 250000000),
    max_nesting integer not null default 128 check (max_nesting between 2 and 190),
    max_map_width integer not null default 1000000 check (max_map_width > 0),
    max_steps integer not null default 1000 check (max_steps > 0),
    max_error_length integer not null default 16000 check (max_error_length >= 200),
    -- Null keeps finished runs for ever.
    retention interval default '30 days' check (retention >= '0')
);
insert into pgflowq.settings default values;

-- Who was given which access, so that each migration can extend it to what it adds.
create table pgflowq.grants (
    grantee regrole primary key,
    access text not null
);

create type pgflowq.face as enum ('flows', 'celery');

create table pgflowq.queues (
    queue_name text primary key check (queue_name <> ''),
    pgmq_name text not null unique,
    face pgflowq.face not null,
    paused boolean not null default false,
    created_at timestamptz not null default now()
);

-- Messages that could not be read or kept killing their worker, kept until they are replayed.
create table pgflowq.set_aside (
    set_aside_id bigint generated always as identity primary key,
    queue_name text not null,
    message_id bigint not null,
    body jsonb,
    headers jsonb,
    reason text not null,
    set_aside_at timestamptz not null default now()
);
create index on pgflowq.set_aside (queue_name, set_aside_id);

create type pgflowq.leased_message as (
    message_id bigint,
    lease_token integer,
    lost_leases integer,
    body jsonb
);
