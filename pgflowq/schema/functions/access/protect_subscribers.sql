-- Undoes the transaction that has made or changed a table, if that would reach a subscriber. Logical
-- replication carries no DDL, and one row that a subscriber has no place for stops it for all tables.
create or replace function pgflowq.protect_subscribers(
    refusal text, error_code text, schema_name name, table_name name default null
)
returns void
language plpgsql as $$
declare
    publication name := (select min(p) from pgflowq.subscribed_publications(schema_name, table_name) p);
begin
    if publication is not null then
        raise exception '%: the publication "%" includes pgflowq''s tables, and a subscriber stops at the first table or column that it lacks.',
            refusal, publication
            using errcode = error_code, hint = format(
                'In one transaction, drop the publication and create it again for your own tables only. '
                'If its consumers cope with new tables, as Debezium does, run instead: '
                'comment on publication %I is ''pgflowq may change its tables'';',
                publication
            );
    end if;
end
$$;
