-- Takes up a failed or cancelled run where it stopped. A signal that a step refused is forgotten,
-- so that the run waits for another.
create or replace function pgflowq.retry_run(run_id uuid, force boolean default false)
returns void
language plpgsql security definer as $$
begin
    perform pgflowq.retry_or_raise(run_id, jsonb_build_object('force', force));
end
$$;
