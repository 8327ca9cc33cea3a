-- New runs with their labels and key fields filled in. It refuses those that are past a limit.
create or replace function pgflowq.with_checked_keys(new_runs pgflowq.new_run[], run_keys jsonb)
returns pgflowq.new_run[]
language plpgsql immutable as $$
begin
    if run_keys is not null then
        new_runs := pgflowq.with_key_fields(new_runs, run_keys);
    end if;
    perform pgflowq.check_keys(new_runs);
    return new_runs;
end
$$;
