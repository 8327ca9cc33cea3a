-- The publications through which a new or changed table would reach a subscriber. They are those that
-- include the table, or with no table's name any table of the schema.
--
-- PostgreSQL does not record which publications a slot reads, so any slot counts for all. Nor can it
-- tell whether a consumer copes with new tables, so a comment on the publication says that.
create or replace function pgflowq.subscribed_publications(schema_name name, table_name name default null)
returns setof name
language plpgsql stable security definer as $$
begin
    if exists (
        select from pg_replication_slots where database = current_database() and plugin = 'pgoutput'
    ) then
        return query
        select distinct p.pubname
        from pg_publication p join pg_publication_tables t on t.pubname = p.pubname
        where t.schemaname = schema_name and t.tablename = coalesce(table_name, t.tablename)
            and coalesce(obj_description(p.oid, 'pg_publication'), '') !~ 'pgflowq may change its tables'
        order by 1;
    end if;
end
$$;
