-- Dashboard panels for the final figure. A query stops being evidence once it is profiled, as
-- latency_histogram, edge_bound_paths and visitors_by_service are. Renew the set whole, so that
-- its slow queries do not drop out.

-- name: overview
select count(*) as requests, count(user_id) as signed_in, sum(bytes_out) as sent,
    avg(latency_ms) as mean_ms, count(*) filter (where status between 400 and 499) as rejected
from logs
where ts >= timestamp '2025-03-03 00:00:00' and ts < timestamp '2025-03-31 00:00:00';

-- name: service_series
select date_bin(interval '6 hours', ts) as bucket, service, count(*) as requests,
    max(upstream_ms) as worst_upstream_ms
from logs
where ts >= timestamp '2025-03-18 00:00:00'
group by 1, 2 order by 1, 2;
-- dialect: duckdb
select time_bucket(interval '6 hours', ts) as bucket, service, count(*) as requests,
    max(upstream_ms) as worst_upstream_ms
from logs
where ts >= timestamp '2025-03-18 00:00:00'
group by 1, 2 order by 1, 2;
-- dialect: clickhouse
select toStartOfInterval(ts, interval 6 hour) as bucket, service, count(*) as requests,
    max(upstream_ms) as worst_upstream_ms
from logs
where ts >= timestamp '2025-03-18 00:00:00'
group by 1, 2 order by 1, 2;

-- name: hour_of_day
select extract(hour from ts) as hour_of_day, count(*) as requests,
    avg(case when cache_hit then 1 else 0 end) as hit_rate
from logs
where method = 'GET'
group by 1 order by 1;

-- name: latency_histogram
select cast(floor(latency_ms / 25) as int) as bucket, count(*) as requests
from logs
where latency_ms < 1000 and service in ('api', 'search', 'cart', 'checkout')
group by 1 order by 1;

-- name: timeouts
select date_trunc('day', ts) as day, error, count(*) as failures, count(distinct host) as hosts
from logs
where error like '%timeout%' or status in (502, 503)
group by 1, 2 order by 1, 2;

-- name: jittery_hosts
select host, var_samp(upstream_ms) as jitter, avg(upstream_ms) as mean_ms,
    sum(bytes_out) filter (where status = 200) as sent
from logs
where not cache_hit and ts >= timestamp '2025-03-10 00:00:00'
group by 1 order by jitter desc, 1 limit 15;

-- name: regional_cost
select coalesce(country, 'unknown') as region, method, sum(bytes_out * 8 + bytes_in * 2) as weight,
    avg(abs(clock_skew_ms)) as drift_ms
from logs
where country is null or country not in ('US', 'CA')
group by 1, 2 order by weight desc, 1, 2 limit 30;

-- name: edge_bound_paths
select path, status, count(*) as requests, avg(latency_ms) as mean_ms
from logs
where latency_ms > 2 * upstream_ms and path like '%/v2/%'
group by 1, 2 order by requests desc, 1, 2 limit 20;

-- name: rejected_clients
select client, count(*) as rejected, min(ts) as first_seen, max(ts) as last_seen
from logs
where status in (401, 403, 404, 429)
group by 1 having count(*) >= 5 order by rejected desc, 1 limit 25;

-- name: visitors_by_service
select service, count(distinct client) as visitors
from logs
where ts >= timestamp '2025-03-24 00:00:00' and ts < timestamp '2025-03-31 00:00:00'
group by 1 order by visitors desc, 1;

-- name: heavy_accounts
select user_id, sum(bytes_out) as sent, sum(latency_ms) as busy_ms
from logs
where user_id is not null and service <> 'static'
group by 1 order by sent desc, 1 limit 20;

-- name: largest_responses
select ts, service, path, country, user_id, bytes_out
from logs
where clock_skew_ms < -250 and ts >= timestamp '2025-03-16 12:00:00'
order by bytes_out desc, ts limit 50;
