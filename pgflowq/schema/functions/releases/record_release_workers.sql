-- Remembers the workers that run a commit, if a release has been cut from it. A starting worker
-- calls this, and so does a cut. The lock makes sure that the second of the two sees the first.
create or replace function pgflowq.record_release_workers(commit_id text)
returns void
language plpgsql security definer as $$
begin
    perform pg_advisory_xact_lock(hashtextextended('pgflowq.releases', 0));
    insert into pgflowq.release_workers
    select worker_id, git_commit from pgflowq.workers
    where git_commit = commit_id
        and exists (select from pgflowq.releases where git_commit = commit_id)
    on conflict do nothing;
end
$$;
