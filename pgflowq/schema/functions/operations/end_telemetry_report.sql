-- Records the receiver's answer to a telemetry report.
create or replace function pgflowq.end_telemetry_report(report bigint, answer text)
returns void
language plpgsql security definer as $$
begin
    update pgflowq.telemetry_reports set outcome = answer
    where report_id = report and outcome is null;
end
$$;
