-- Starts a run from any language, or a trigger, and returns its id.
create or replace function pgflowq.start_flow(
    flow_name text,
    input jsonb default '{}',
    idempotency_key text default null,
    priority integer default 0,
    start_delay interval default null
)
returns uuid
language plpgsql security definer as $$
begin
    return pgflowq.start_by_name(flow_name, input, null, idempotency_key, priority, start_delay);
end
$$;

-- The same, with labels. A parameter cannot be added to a function that users' objects may depend on.
create or replace function pgflowq.start_flow(
    flow_name text,
    input jsonb,
    labels jsonb,
    idempotency_key text default null,
    priority integer default 0,
    start_delay interval default null
)
returns uuid
language plpgsql security definer as $$
begin
    return pgflowq.start_by_name(flow_name, input, labels, idempotency_key, priority, start_delay);
end
$$;
