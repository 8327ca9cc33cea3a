-- A claim with a token that is never used again, in the form that claim_in reads.
create or replace function pgflowq.new_claim(worker uuid, claimed_at timestamptz)
returns jsonb
language sql
return jsonb_build_array(nextval('pgflowq.claim_tokens'), worker, extract(epoch from claimed_at));
