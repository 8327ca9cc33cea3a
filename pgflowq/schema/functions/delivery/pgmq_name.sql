-- PGMQ folds case and takes 47 characters. A simple name maps to itself and any other gets a
-- hash. A name that looks hashed, or like another queue's index, is not simple.
create or replace function pgflowq.pgmq_name(queue text)
returns text
language plpgsql immutable as $$
begin
    -- Every send and claim comes through here, and a regular expression would cost 0.3 ms.
    if length(queue) <= 47 and ltrim(queue, 'abcdefghijklmnopqrstuvwxyz0123456789_') = ''
        and not (queue like E'%\\_' || repeat('_', 20) and ltrim(right(queue, 20), '0123456789abcdef') = '')
        and queue not like all (array[E'%\\_pkey', E'%\\_vt\\_idx', E'%\\_msg\\_id\\_seq'])
    then
        return queue;
    end if;
    return left(regexp_replace(lower(queue collate "C"), '[^a-z0-9]', '_', 'g'), 26)
        || '_' || left(encode(sha256(convert_to(queue, 'UTF8')), 'hex'), 20);
end
$$;
