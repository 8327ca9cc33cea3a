-- A moment as it stands in a sentence for people, whatever the session's time zone and date style.
create or replace function pgflowq.time_in_words(moment timestamptz)
returns text
language sql stable
return to_char(moment at time zone 'UTC', 'YYYY-MM-DD HH24:MI:SS "UTC"');
