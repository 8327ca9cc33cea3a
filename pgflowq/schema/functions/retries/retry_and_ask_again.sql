-- Retries a run, which then waits for new signals in place of those that a failed step was given.
create or replace function pgflowq.retry_and_ask_again(run_id uuid, force boolean default false)
returns void
language plpgsql security definer as $$
begin
    perform pgflowq.retry_or_raise(run_id, jsonb_build_object('force', force, 'ask_again', true));
end
$$;
