-- Grants a role the tables and functions that its kind of access includes. This is the one place
-- that defines what a producer, a controller, a worker and a reader may do.
--
-- No role may write to a table, or see a queue, except through the functions. Those run as their
-- owner, so a queue that is created later needs no grant.
create or replace function pgflowq.apply_grant(grantee regrole, access text)
returns void
language plpgsql as $$
declare
    run_tables constant name[] := '{
        migrations, settings, flow_versions, steps, runs, step_states, step_tasks, failed_attempts,
        incomplete_runs, events, workers, worker_states, serving_workers, workflows, firings, releases, release_flows,
        ended_dashboard_sessions, limits, checkpoints, stream_items, run_labels, celery_worker_states,
        unreached_checkpoints
    }';
    reading constant name[] := '{
        register_listener,
        current_claim, current_version, workflow_states, awaited_commit, release_of_run, why_waiting, open_waits
    }';
    monitoring constant name[] := '{
        subscribed_publications,
        stalled_tasks, unserved_tasks, signals_of_failed_steps, is_resumed_by_retry,
        projected_size, queue_counts, limit_figures, held_up_keys, has_skipped_work, celery_etas,
        list_celery_messages, find_celery_message, describe_celery_message,
        limits_in_force
    }';
    starting constant name[] := '{
        start_flow, start_runs_returning_ids, register_flows, ensure_queue,
        declare_workflows, create_workflow, unschedule_workflow, start_slots, check_tick,
        notify_after_commit, limit_key, pause_limit, resume_limit,
        celery_send, celery_routes, celery_channel, celery_declare_queue, celery_declare_exchange,
        celery_exchange_kind, celery_bind, celery_queue_length, celery_restore_tables,
        celery_has_durable_exchange, celery_is_bound, celery_size_chord, celery_read_results
    }';
    steering constant name[] := '{
        cancel_run, cancel_batch, signal, signal_item, retry_run, retry_and_ask_again, try_to_retry, retry_batch,
        deployed_version
    }';
    operating constant name[] := '{
        drain_workers, pause_queue, purge_flow_queue, purge_pending_runs, take_set_aside, prune_runs,
        prune_leftovers, cut_release, delete_workflow, pause_workflow, resume_workflow,
        end_dashboard_session, add_key_prefix, revoke_celery_task
    }';
begin
    execute format(
        'grant usage on schema pgflowq to %1$s;'
        'grant select on %2$s to %1$s;'
        'grant execute on function %3$s to %1$s',
        grantee,
        (
            select string_agg(oid::regclass::text, ', ') from pg_class
            where relnamespace = 'pgflowq'::regnamespace and relkind in ('r', 'v') and case access
                -- The address that telemetry is sent to may hold a secret.
                when 'reader' then relname not like 'telemetry%'
                when 'worker' then relname = any (run_tables) or relname = 'queues'
                else relname = any (run_tables)
            end
        ),
        (
            select string_agg(oid::regprocedure::text, ', ') from pg_proc
            where pronamespace = 'pgflowq'::regnamespace and prosecdef and case access
                when 'reader' then proname = any (reading || monitoring)
                when 'producer' then proname = any (reading || starting)
                when 'controller' then proname = any (reading || starting || steering)
                when 'worker' then proname <> all (operating)
            end
        )
    );
end
$$;
