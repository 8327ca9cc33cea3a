-- Returns the lowest id that a run started at `moment` can have. A run's id begins with its start
-- time in milliseconds, by the database's clock, so a range of ids selects a range of time
-- without an index on time.
create or replace function pgflowq.first_run_id_at(moment timestamptz)
returns uuid
language plpgsql immutable as $$
declare
    milliseconds bigint := greatest(extract(epoch from moment - timestamptz 'epoch'), 0) * 1000;
begin
    return rpad(lpad(to_hex(milliseconds), 12, '0'), 32, '0');
end
$$;
