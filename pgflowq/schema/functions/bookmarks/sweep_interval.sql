-- How long to wait before repeating a read that stepped over so many dead index entries. It is null
-- if they were too few to matter. Such reads then take about a hundredth of a core.
create or replace function pgflowq.sweep_interval(dead_entries bigint)
returns interval
language sql immutable
return case when dead_entries > 2000 then make_interval(secs => least(dead_entries / 50000.0, 60)) end;
