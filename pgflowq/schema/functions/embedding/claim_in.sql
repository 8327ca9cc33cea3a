-- The claim that a leased message holds for an embedded task. Its `leased` header is then the array
-- [token, worker, seconds since 1970], which is half the size of an object.
create or replace function pgflowq.claim_in(headers jsonb)
returns pgflowq.claim
language sql stable
return row(
    (headers #> '{leased,0}')::bigint,
    (headers #>> '{leased,1}')::uuid,
    to_timestamp((headers #> '{leased,2}')::double precision)
)::pgflowq.claim;
