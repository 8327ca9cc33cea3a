-- When the queue's first lease may be taken over, or null if it has none.
--
-- Nobody can renew while the server is down. So if a leased message is older than the server's
-- start, its holder gets some seconds to reconnect, and to renew or report.
create or replace function pgflowq.next_lease_expiry(queue text)
returns timestamptz
language plpgsql as $$
declare
    grace_ends_at constant timestamptz := pg_postmaster_start_time() + interval '10s';
    expires_at timestamptz;
    spans_restart boolean;
begin
    execute format(
        $first$ select vt from %s where headers -> 'leased' is not null order by vt limit 1 $first$,
        pgflowq.queue_table(queue)
    ) into expires_at;

    if expires_at < grace_ends_at and clock_timestamp() < grace_ends_at then
        execute format(
            $older$
            select exists (select from %s where headers -> 'leased' is not null and enqueued_at < $1)
            $older$,
            pgflowq.queue_table(queue)
        ) into spans_restart using pg_postmaster_start_time();
    end if;
    return case when spans_restart then grace_ends_at else expires_at end;
end
$$;
