-- Returns whether telemetry is enabled and no report has been sent to its receiver for a day.
create or replace function pgflowq.telemetry_is_due()
returns boolean
language plpgsql security definer as $$
begin
    return exists (
        select from pgflowq.telemetry t
        where t.url is not null and not exists (
            select from pgflowq.telemetry_reports r
            where r.url = t.url and r.sent_at > now() - interval '1 day'
        )
    );
end
$$;
