-- name: claim
-- Like the next, it does nothing and returns no row if the step ids may have come to mean others.
select * from pgflowq.claim_tasks(%s, %s, %s, %s, %s, %s, %s)
where exists (select from pgflowq.flow_versions where version_id = %s and registered_at = %s);

-- name: settle_and_claim
select * from pgflowq.settle_and_claim(%s, %s, %s, %s, %s, %s, %s, %s)
where exists (select from pgflowq.flow_versions where version_id = %s and registered_at = %s);

-- name: has_work
select pgflowq.has_work(%s, %s::jsonb, %s, %s);
