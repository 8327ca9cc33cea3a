-- Resumes a paused workflow from the tick `next_at`, which the caller has computed from the
-- definition `seen_digest`. Returns false if the definition has changed since.
create or replace function pgflowq.resume_workflow(
    workflow text, seen_digest text, next_at timestamptz
)
returns boolean
language plpgsql security definer as $$
begin
    perform pgflowq.notify_at_commit('pgflowq_workflows');
    update pgflowq.workflows
    set paused = false,
        next_fire_at = case when paused then greatest(next_fire_at, next_at) else next_fire_at end
    where workflow_name = workflow and digest = seen_digest;
    return found;
end
$$;
