-- When the queue's first lease may be taken over, or null if it has none. If finding that out
-- was dear, `ask_again_in` is the least time for which the caller should not repeat it.
--
-- Nobody can renew while the server is down. So if a leased message is older than the server's
-- start, its holder gets some seconds to reconnect, and to renew or report.
create or replace function pgflowq.next_lease_expiry(
    queue text, out expires_at timestamptz, out ask_again_in interval
)
language plpgsql as $$
declare
    grace_ends_at constant timestamptz := pg_postmaster_start_time() + interval '10s';
    leases_index constant oid := to_regclass('pgmq.leased_' || pgflowq.pgmq_name(queue));
    entries bigint := pg_stat_get_xact_tuples_returned(leases_index);
    spans_restart boolean;
begin
    execute format(
        $first$ select vt from %s where headers -> 'leased' is not null order by vt limit 1 $first$,
        pgflowq.queue_table(queue)
    ) into expires_at;
    entries := pg_stat_get_xact_tuples_returned(leases_index) - entries;
    ask_again_in := pgflowq.sweep_interval(entries);

    if expires_at < grace_ends_at and clock_timestamp() < grace_ends_at then
        execute format(
            $older$
            select exists (select from %s where headers -> 'leased' is not null and enqueued_at < $1)
            $older$,
            pgflowq.queue_table(queue)
        ) into spans_restart using pg_postmaster_start_time();
    end if;
    expires_at := case when spans_restart then grace_ends_at else expires_at end;
end
$$;
