-- Takes runs out of pgflowq.run_labels. That has no index by run, so it takes each run's labels too.
create or replace function pgflowq.unindex_labels(run_ids uuid[], labels jsonb[])
returns void
language plpgsql as $$
begin
    delete from pgflowq.run_labels where ctid = any (array(
        select listed.ctid
        from unnest(run_ids, labels) as r (run_id, its_labels), jsonb_each_text(its_labels), lateral (
            select ctid from pgflowq.run_labels where label = key || '=' || value and run_id = r.run_id offset 0
        ) listed
    ));
end
$$;
