-- The queues that kombu has declared. A durable one is a PGMQ queue of its own. A transient one
-- is only this row: its messages wait in lanes of the shared queue "pgflowq.transient".
create table pgflowq.celery_queues (
    queue_name text primary key,
    transient_id bigint unique,
    -- Each connection that keeps a transient queue alive, with the time until which it does.
    holds jsonb,
    expires_at timestamptz,
    message_ttl interval,
    check (num_nulls(transient_id, holds, expires_at) in (0, 3))
) with (fillfactor = 50);
create sequence pgflowq.celery_transient_ids;

create table pgflowq.celery_exchanges (
    exchange text primary key,
    kind text not null check (kind in ('direct', 'topic', 'fanout')),
    -- An auto-delete exchange goes once this has passed and nothing is bound to it.
    expires_at timestamptz
);

create table pgflowq.celery_bindings (
    exchange text not null,
    binding_key text not null,
    queue_name text not null references pgflowq.celery_queues on delete cascade,
    -- The key as a regular expression, for topic exchanges.
    pattern text not null,
    primary key (exchange, binding_key, queue_name)
);
create index on pgflowq.celery_bindings (queue_name);

-- The last task that each sender has sent, by which a retry of it is known.
create table pgflowq.celery_receipts (
    sender uuid not null,
    queue_name text not null,
    last_number integer not null,
    expires_at timestamptz not null,
    primary key (sender, queue_name)
) with (fillfactor = 50);
create index on pgflowq.celery_receipts (expires_at);

-- A revoke names a task's id (with an empty stamp), or a stamp and its value.
create table pgflowq.celery_revokes (
    stamp text not null,
    value text not null,
    -- It holds for messages sent before this, however long they wait.
    sent_before timestamptz not null,
    primary key (stamp, value)
);
create index on pgflowq.celery_revokes (sent_before);

create table pgflowq.celery_results (
    key text primary key,
    value bytea not null,
    succeeded boolean not null,
    -- The delivery that reported, if its task is acknowledged late.
    queue_name text,
    message_id bigint,
    lease_token integer,
    expires_at timestamptz not null
);
create index on pgflowq.celery_results (expires_at);

create table pgflowq.celery_chords (
    chord_key text primary key,
    -- Null until the last member is about to be sent. Others may have finished by then.
    size integer,
    added integer not null default 0,
    finished integer not null default 0,
    fired boolean not null default false,
    expires_at timestamptz not null
) with (fillfactor = 50);
create index on pgflowq.celery_chords (expires_at);

create table pgflowq.celery_chord_parts (
    chord_key text not null references pgflowq.celery_chords on delete cascade,
    group_index integer not null,
    task_id text not null,
    value bytea not null,
    primary key (chord_key, group_index, task_id)
);
