-- What 0012 needs to read of the history. It is read here, before any lock that others would wait for is taken.

-- This waits for the transactions that are starting runs, and the error gives the lock up again. So a run that is not
-- seen below is started later, and has a recent id or else an entry in `run_index`.
do $$
begin
    lock table pgflowq.runs in share mode;
    raise sqlstate 'PQ000';
exception when sqlstate 'PQ000' then
    null;
end
$$;

create unlogged table pgflowq.runs_to_convert (run_id uuid not null);
set local enable_seqscan = off;
do $$
begin
    if to_regclass('pgflowq.incomplete_runs') is not null then
        insert into pgflowq.runs_to_convert select run_id from pgflowq.incomplete_runs where status = 'started';
        return;
    end if;
    insert into pgflowq.runs_to_convert select run_id from pgflowq.runs where status = 'started';
    -- Only this index can show 0012 the runs that are retried from now on. So 0007 is given another to drop.
    alter index pgflowq.runs_by_status rename to former_runs_by_status;
    create index runs_by_status on pgflowq.runs_to_convert (run_id);
end
$$;
set local enable_seqscan to default;

create table pgflowq.signals_by_name (
    run_id uuid not null,
    name text collate "C" not null,
    payload jsonb not null,
    sent_at timestamptz not null default clock_timestamp()
);
insert into pgflowq.signals_by_name
select s.run_id, d.step_name, s.payload, s.sent_at from pgflowq.signals s join pgflowq.steps d using (step_id);
alter table pgflowq.signals_by_name add constraint signals_by_name_pkey primary key (run_id, name);
do $$
begin
    if to_regclass('pgflowq.checkpoint_signals') is not null then
        insert into pgflowq.signals_by_name table pgflowq.checkpoint_signals on conflict do nothing;
    end if;
end
$$;
