-- Whether an outermost run has anything for a retry with `skipped` to take up.
create or replace function pgflowq.has_skipped_work(run_id uuid)
returns boolean
language plpgsql stable security definer as $$
begin
    return pgflowq.steps_skipped_for_failing(array[run_id]) <> '{}';
end
$$;
