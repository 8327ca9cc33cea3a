-- Deletes a task's result, or a group.
create or replace function pgflowq.celery_forget_result(result_key text)
returns void
language plpgsql security definer as $$
begin
    delete from pgflowq.celery_results where key = result_key;
end
$$;
