-- name: begin_snapshot
-- A page is never worth a long query on the database that does the work. Every statement has an
-- index, which must be used even when a burst of runs has left the statistics behind.
set transaction isolation level repeatable read, read only;
set local statement_timeout = '15s';
set local enable_seqscan = off;
set local jit = off;

-- name: ping
select 1;
