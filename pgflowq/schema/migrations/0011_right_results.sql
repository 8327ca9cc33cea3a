-- Processes of earlier releases do not follow these rules, and so may not connect.
alter table pgflowq.migrations alter oldest_client set default 11;
