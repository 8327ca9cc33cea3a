-- Gives a checkpoint the outputs of its runs, which have all completed.
create or replace function pgflowq.join_child_runs(checkpoint pgflowq.checkpoints)
returns void
language plpgsql as $$
declare
    most_bytes constant integer := (select max_payload_bytes from pgflowq.settings where only_row);
    outputs json;
    bytes bigint;
begin
    select json_agg(output order by place) filter (where bytes_so_far <= most_bytes), max(bytes_so_far)
    into outputs, bytes
    from (
        select place, output, sum(octet_length(output::text)) over (order by place) as bytes_so_far
        from unnest(checkpoint.child_run_ids) with ordinality as child (run_id, place),
            lateral (select output from pgflowq.runs where run_id = child.run_id offset 0) r
    ) in_order;

    if bytes <= most_bytes then
        perform pgflowq.end_child_runs(checkpoint, 'completed', outputs);
    else
        perform pgflowq.end_child_runs(checkpoint, 'failed', json_build_object('refusal', format(
            'the outputs of its runs have %s bytes, and the limit (max_payload_bytes) is %s', bytes, most_bytes
        )));
    end if;
end
$$;
