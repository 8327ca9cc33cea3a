-- try_to_retry, whose refusal is an error.
create or replace function pgflowq.retry_or_raise(run_id uuid, options jsonb)
returns void
language plpgsql as $$
declare
    refusal pgflowq.refusal;
begin
    select * into refusal from pgflowq.try_to_retry(run_id, options);
    if refusal.hint is not null then
        raise exception '%', refusal.message using errcode = 'PQ004', hint = refusal.hint;
    elsif found then
        raise exception '%', refusal.message using errcode = 'PQ004';
    end if;
end
$$;
