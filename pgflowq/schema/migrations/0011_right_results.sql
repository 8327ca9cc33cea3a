-- Processes of earlier releases cannot use this schema. Each is refused when it starts, and the
-- workers that are still running are asked to stop.
alter table pgflowq.migrations alter oldest_client set default 11;
update pgflowq.workers set drain_requested = true where expires_at > now();
update pgflowq.celery_workers set drain_requested = true where expires_at > now();

drop function pgflowq.insert_into_step_states, pgflowq.insert_into_step_tasks cascade;
drop function if exists pgflowq.create_runs, pgflowq.due_workflows, pgflowq.queue_figures,
    pgflowq.reopen_runs, pgflowq.start_lone_tasks, pgflowq.start_runs, pgflowq.settle_lost_tasks,
    pgflowq.celery_take, pgflowq.celery_adopt, pgflowq.celery_unregistered_workers;
-- These have other names for their parameters.
drop function if exists pgflowq.ensure_queue, pgflowq.heartbeat, pgflowq.declare_workflows, pgflowq.fire_workflow;
