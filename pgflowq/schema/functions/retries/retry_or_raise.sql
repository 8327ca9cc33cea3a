-- retry_runs for one run, whose refusal is an error.
create or replace function pgflowq.retry_or_raise(run_id uuid, options jsonb)
returns void
language plpgsql security definer as $$
declare
    refusal pgflowq.refusal;
begin
    perform pgflowq.locked_run(run_id);
    select * into refusal from pgflowq.retry_runs(array[run_id], options);
    if refusal.hint is not null then
        raise exception '%', refusal.message using errcode = 'PQ004', hint = refusal.hint;
    elsif found then
        raise exception '%', refusal.message using errcode = 'PQ004';
    end if;
end
$$;
