-- What earlier releases call. They take an answer to mean that there was one run, with a key.
create or replace function pgflowq.start_runs(runs jsonb, shared jsonb)
returns uuid
language plpgsql security definer as $$
declare
    run_ids constant uuid[] := pgflowq.start_runs_returning_ids(runs, shared);
begin
    return case when jsonb_array_length(runs) = 1 then run_ids[1] end;
end
$$;
