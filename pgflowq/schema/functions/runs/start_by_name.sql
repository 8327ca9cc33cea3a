-- What both forms of start_flow do.
create or replace function pgflowq.start_by_name(
    flow_name text, input jsonb, labels jsonb, idempotency_key text, priority integer, start_delay interval
)
returns uuid
language plpgsql as $$
declare
    run_id uuid := pgflowq.new_run_id();
begin
    if priority not between -100 and 100 then
        raise exception 'A priority is -100 to 100, not %.', priority using errcode = 'PQ001';
    end if;
    if length(idempotency_key) not between 1 and 500 then
        raise exception 'An idempotency key has 1 to 500 characters.' using errcode = 'PQ002';
    end if;
    perform pgflowq.check_payload(input, 'The input');
    return coalesce(
        (pgflowq.start_runs_returning_ids(
            jsonb_build_array(jsonb_build_object('run_id', run_id, 'input', input)),
            jsonb_build_object(
                'version_id', pgflowq.current_version(flow_name),
                'idempotency_key', idempotency_key,
                'priority', priority,
                'not_before', clock_timestamp() + start_delay,
                'labels', labels
            )
        ))[1],
        run_id
    );
end
$$;
