-- What 0012 needs to read of the history. It is read here, before any lock that others would wait for is taken.

create unlogged table pgflowq.runs_to_convert (run_id uuid not null);
set local enable_seqscan = off;
do $$
begin
    if to_regclass('pgflowq.incomplete_runs') is null then
        insert into pgflowq.runs_to_convert select run_id from pgflowq.runs where status <> 'completed';
    else
        insert into pgflowq.runs_to_convert select run_id from pgflowq.incomplete_runs;
    end if;
end
$$;
reset enable_seqscan;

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
