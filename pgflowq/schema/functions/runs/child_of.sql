-- A new run under a task of `parent`: a subflow, or with a `checkpoint`, a child run that a handler starts.
create or replace function pgflowq.child_of(
    parent pgflowq.runs, step_id integer, task_index integer, checkpoint text,
    run_id uuid, version_id integer, input jsonb, not_before timestamptz
)
returns pgflowq.new_run
language plpgsql immutable as $$
begin
    return (
        run_id, version_id, input, parent.priority, null, not_before, null, null, parent.scheduled_for,
        parent.environment, parent.release_id, parent.pinned_commit, parent.trace_context,
        coalesce(parent.root_run_id, parent.run_id), parent.run_id, step_id, task_index, parent.labels,
        null, checkpoint, null
    )::pgflowq.new_run;
end
$$;
