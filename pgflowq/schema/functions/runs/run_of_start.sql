-- The run that a start has made already: the one with its id, or else the one with its idempotency key.
-- The second lookup names nothing but the key's index, so that no plan can walk the flow's runs.
create or replace function pgflowq.run_of_start(own_id uuid, flow text, key text)
returns uuid
language plpgsql as $$
begin
    return coalesce(
        (select run_id from pgflowq.runs where run_id = own_id),
        (select run_id from pgflowq.runs where idempotency_key = key and flow_name collate "C" = flow)
    );
end
$$;
