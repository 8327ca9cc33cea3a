-- name: ping
select;
