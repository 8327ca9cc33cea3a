-- The claim on an embedded task that has not finished, for the view step_tasks.
create or replace function pgflowq.current_claim(queue text, message_id bigint)
returns pgflowq.claim
language plpgsql stable strict security definer as $$
declare
    headers jsonb;
begin
    if to_regclass(pgflowq.queue_table(queue)) is not null then
        execute format('select headers from %s where msg_id = $1', pgflowq.queue_table(queue))
        into headers using message_id;
    end if;
    return pgflowq.claim_in(headers);
end
$$;
