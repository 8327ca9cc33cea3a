-- Finding runs by label, and counting them without reading them.

-- A row for each label of each run, written "name=value". A GIN index on `runs.labels` could not
-- give the newest runs first, so a page of a common label would have to read all of its runs.
create table pgflowq.run_labels (
    label text collate "C",
    run_id uuid,
    primary key (label, run_id)
);

-- How many of the stored runs were started in each minute, and in each half hour, of the last
-- eight days. advance_run_counts fills it, for the runs of earlier versions too.
create table pgflowq.run_counts (
    minutes integer check (minutes in (1, 30)),
    starts_at timestamptz,
    flow_name text,
    runs bigint not null,
    primary key (minutes, starts_at, flow_name)
);

create table pgflowq.run_counts_progress (
    only_row boolean primary key default true check (only_row),
    -- A whole minute. The runs that were started from then on are not in the counts.
    counted_until timestamptz not null default 'epoch'
);
insert into pgflowq.run_counts_progress default values;

-- The minutes to count again. It has no key, so that those who add to it never wait for each other.
create table pgflowq.stale_run_counts (minute timestamptz not null);
alter table pgflowq.stale_run_counts replica identity full;
create index stale_run_counts_by_minute on pgflowq.stale_run_counts (minute);
