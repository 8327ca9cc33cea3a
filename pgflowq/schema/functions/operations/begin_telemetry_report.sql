-- Records the day's report and says where to send it. Of several workers, one gets a row.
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
