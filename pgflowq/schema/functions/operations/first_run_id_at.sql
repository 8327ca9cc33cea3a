-- The lowest id of a run that starts at that moment. Ids stand in for an index on time.
create or replace function pgflowq.first_run_id_at(moment timestamptz)
returns uuid
language plpgsql immutable as $$
declare
    milliseconds bigint := greatest(extract(epoch from moment - timestamptz 'epoch'), 0) * 1000;
begin
    return rpad(lpad(to_hex(milliseconds), 12, '0'), 32, '0');
end
$$;
