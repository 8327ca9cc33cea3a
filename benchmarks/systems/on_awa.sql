-- name: completed
-- The view awa.jobs builds a row for every job, and that time would be charged to Awa.
select (select coalesce(sum(completed_count), 0) from awa.receipt_completion_batches)
    + (select count(*) from awa.done_entries where state = 'completed')
    + (select coalesce(sum(pruned_completed_count), 0) from awa.queue_terminal_rollups)
