-- A dump has a regrole as a name, and the whole restore would fail on a server without that role.
alter table pgflowq.grants
    alter grantee type oid,
    add role_name name,
    -- A restore makes a new table. If this is not its id, `grantee` is another server's.
    add table_id oid not null default 'pgflowq.grants'::regclass::oid;
update pgflowq.grants set role_name = pg_get_userbyid(grantee);
alter table pgflowq.grants alter role_name set not null, alter table_id drop default;

-- The schemas in which no function is open to PUBLIC. PGMQ's is one if pgflowq has installed it.
create table pgflowq.private_schemas (schema_name name primary key);
insert into pgflowq.private_schemas values ('pgflowq'), ('pgflowq_queues');
insert into pgflowq.private_schemas
select 'pgmq' where not exists (
    select from pg_proc
    where pronamespace = 'pgmq'::regnamespace and has_function_privilege('public', oid, 'execute')
);

-- A restore without privileges leaves every function open to PUBLIC. The last thing that any restore
-- does is to refresh materialized views, so this one has the restore itself close them again.
create function pgflowq.apply_access() returns timestamptz language plpgsql as 'begin end';
create materialized view pgflowq.access_applied as select pgflowq.apply_access() as applied_at
with no data;
