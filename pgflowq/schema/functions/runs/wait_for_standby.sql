-- Makes this transaction's commit wait for a synchronous standby, for a start that an existing run answers.
-- That run may have reached no standby yet, if its own commit was interrupted.
--
-- Only a transaction that writes waits. Setting a sequence is the least write: it locks no row, and leaves
-- nothing to vacuum.
create or replace function pgflowq.wait_for_standby()
returns void
language plpgsql as $$
begin
    perform setval('pgflowq.standby_marker', 1);
end
$$;
