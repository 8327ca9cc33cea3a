-- Records the day's telemetry report, and returns where to send it. If several workers call at
-- once, the lock on the settings row lets only the first find the report due. The others get no
-- row.
create or replace function pgflowq.begin_telemetry_report(report json)
returns table (report_id bigint, url text)
language plpgsql security definer as $$
begin
    perform from pgflowq.telemetry for update;
    if pgflowq.telemetry_is_due() then
        return query
        insert into pgflowq.telemetry_reports as r (url, document)
        select t.url, report from pgflowq.telemetry t
        returning r.report_id, r.url;
    end if;
end
$$;
