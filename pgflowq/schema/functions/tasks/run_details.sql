-- What a handler's context says of its run, as JSON. Null for a run of which there is nothing to say.
create or replace function pgflowq.run_details(
    environment text, scheduled_for timestamptz, trace_context jsonb, status text,
    failed_step text, error text, traceback text
)
returns text
language sql stable
return case when num_nonnulls(environment, scheduled_for, trace_context) > 0 or status <> 'started'
    then jsonb_build_object(
        'environment', environment, 'scheduled_for', scheduled_for, 'trace_context', trace_context,
        'status', status, 'failed_step', failed_step, 'error', error, 'traceback', traceback
    )::text
end;
