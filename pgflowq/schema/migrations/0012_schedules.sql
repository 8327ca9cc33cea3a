-- Schedules that are made at run time. There may be very many, so a worker reads only those that it needs.

-- What each of a workflow's runs is labelled with. It is part of the definition.
alter table pgflowq.workflows add column labels jsonb;

create index workflows_by_next_tick on pgflowq.workflows (next_fire_at)
    where not paused and retired_at is null and next_fire_at is not null;
create index workflows_in_code on pgflowq.workflows (workflow_name) where version_id is not null;
create index refused_firings on pgflowq.firings (firing_id) where outcome = 'refused';

-- The workers that have run a release's commit. A row outlasts the worker's own, since tasks name it.
create table pgflowq.release_workers (
    worker_id uuid primary key,
    git_commit text not null
);
insert into pgflowq.release_workers
select worker_id, git_commit from pgflowq.workers
where git_commit in (select git_commit from pgflowq.releases);
