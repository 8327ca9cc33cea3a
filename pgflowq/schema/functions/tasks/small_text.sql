-- A payload as text, if it is small enough to travel with a claim. Otherwise null.
create or replace function pgflowq.small_text(payload jsonb)
returns text
language sql stable
return case when pg_column_size(payload) <= 2048 then payload::text end;
