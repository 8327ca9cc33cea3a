-- A version 7 UUID. Ids that rise with time keep the run tables' indexes warm at one end.
create or replace function pgflowq.new_run_id()
returns uuid
language plpgsql as $$
declare
    microseconds bigint := extract(epoch from clock_timestamp()) * 1000000;
begin
    return lpad(to_hex(microseconds / 1000), 12, '0')
        || '7' || lpad(to_hex(microseconds % 1000 * 4), 3, '0')
        || right(replace(gen_random_uuid()::text, '-', ''), 16);
end
$$;
