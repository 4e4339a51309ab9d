-- Dashboard panels for the final figure. A query stops being evidence once it is profiled. Renew
-- the set whole, so that its slow queries do not drop out.

-- name: status_ticker
select count(*) / 900e0 as requests_per_second, count(distinct host) as reporting_hosts,
    count(*) filter (where status >= 500) as failures, avg(latency_ms) as mean_ms,
    max(ts) as newest
from logs
where ts >= timestamp '2025-04-01 23:45:00';

-- name: recent_failures
select ts, host, method, path, status, error, upstream_ms
from logs
where status >= 500 and ts >= timestamp '2025-04-01 00:00:00'
order by ts desc, host, path, upstream_ms limit 100;

-- name: host_drilldown
select date_bin(interval '10 minutes', ts) as bucket, count(*) as requests,
    avg(upstream_ms) as upstream_mean_ms, max(latency_ms) as worst_ms, sum(bytes_out) as sent
from logs
where host = 'catalog-17' and ts >= timestamp '2025-03-31 00:00:00'
group by 1 order by 1;
-- dialect: duckdb
select time_bucket(interval '10 minutes', ts) as bucket, count(*) as requests,
    avg(upstream_ms) as upstream_mean_ms, max(latency_ms) as worst_ms, sum(bytes_out) as sent
from logs
where host = 'catalog-17' and ts >= timestamp '2025-03-31 00:00:00'
group by 1 order by 1;
-- dialect: clickhouse
select toStartOfInterval(ts, interval 10 minute) as bucket, count(*) as requests,
    avg(upstream_ms) as upstream_mean_ms, max(latency_ms) as worst_ms, sum(bytes_out) as sent
from logs
where host = 'catalog-17' and ts >= timestamp '2025-03-31 00:00:00'
group by 1 order by 1;

-- name: origin_p90_by_service
select date_trunc('hour', ts) as bucket, service,
    percentile_cont(0.9) within group (order by upstream_ms) as p90_ms
from logs
where not cache_hit and status < 500 and ts >= timestamp '2025-04-01 00:00:00'
group by 1, 2 order by 1, 2;
-- dialect: clickhouse
select date_trunc('hour', ts) as bucket, service,
    quantileExactInclusive(0.9)(upstream_ms) as p90_ms
from logs
where not cache_hit and status < 500 and ts >= timestamp '2025-04-01 00:00:00'
group by 1, 2 order by 1, 2;

-- name: endpoint_regressions
select path, today_ms, usual_ms, today_ms - usual_ms as change_ms
from (
    select path,
        avg(case when ts >= timestamp '2025-04-01 00:00:00' then latency_ms end) as today_ms,
        avg(case when ts < timestamp '2025-04-01 00:00:00' then latency_ms end) as usual_ms
    from logs
    where status = 200 and ts >= timestamp '2025-03-25 00:00:00'
    group by 1 having count(*) >= 50
) as endpoints
where today_ms > usual_ms
order by change_ms desc, 1 limit 20;

-- name: bad_minutes
select service, count(*) as active_minutes,
    count(*) filter (where failures * 20 > requests) as bad_minutes,
    max(failures) as most_failures
from (
    select service, date_trunc('minute', ts) as bucket, count(*) as requests,
        count(error) as failures
    from logs
    where service in ('api', 'account', 'checkout') and ts < timestamp '2025-04-01 00:00:00'
    group by 1, 2
) as by_minute
group by 1 order by 1;

-- name: orders_by_market
select coalesce(country, 'unknown') as market, count(*) as orders,
    count(distinct user_id) as buyers, count(*) filter (where user_id is null) as guest_orders
from logs
where service = 'checkout' and method = 'POST' and status in (200, 204, 302)
    and ts >= timestamp '2025-03-03 00:00:00'
group by 1 order by orders desc, 1 limit 15;

-- name: search_retention
select count(*) as searchers, count(later.user_id) as returned
from (
    select distinct user_id
    from logs
    where service = 'search' and user_id is not null
        and ts >= timestamp '2025-03-17 00:00:00' and ts < timestamp '2025-03-24 00:00:00'
) as cohort
left join (
    select distinct user_id
    from logs
    where user_id is not null
        and ts >= timestamp '2025-03-24 00:00:00' and ts < timestamp '2025-03-31 00:00:00'
) as later on later.user_id = cohort.user_id;

-- name: popular_items
select path, count(distinct client) as viewers, count(*) as views
from logs
where service = 'catalog' and path like '%/items/%' and method = 'GET' and status in (200, 304)
    and ts >= timestamp '2025-03-26 00:00:00'
group by 1 order by viewers desc, views desc, 1 limit 25;

-- name: signed_in_share
select cast(ts as date) as day, count(*) as page_views,
    100 * cast(count(user_id) as double) / count(*) as signed_in_pct
from logs
where method = 'GET' and status < 400 and service not in ('api', 'static', 'admin')
    and ts >= timestamp '2025-03-03 00:00:00'
group by 1 order by 1;

-- name: address_investigation
select service, method, status, count(*) as requests, min(ts) as first_seen, max(ts) as last_seen
from logs
where client = '158.55.121.177' and ts >= timestamp '2025-03-19 00:00:00'
group by 1, 2, 3 order by requests desc, 1, 2, 3;

-- name: bulk_exports
select user_id, count(*) as downloads, sum(bytes_out) as sent, max(bytes_out) as largest,
    count(distinct service) as services
from logs
where (path like '%/export/%' or path like '%/reports/%') and status = 200
    and user_id is not null and ts >= timestamp '2025-03-26 00:00:00'
group by 1 having sum(bytes_out) > 1000000 order by sent desc, 1 limit 20;

-- name: denials_by_hour
select date_trunc('hour', ts) as bucket, status, count(*) as denied,
    count(distinct client) as sources
from logs
where status in (401, 403) and ts >= timestamp '2025-03-30 00:00:00'
group by 1, 2 order by 1, 2;

-- name: weekly_load_heatmap
select extract(isodow from ts) as day_of_week, extract(hour from ts) as hour_of_day,
    count(*) as requests, sum(latency_ms) / 1000 as busy_seconds
from logs
where ts >= timestamp '2025-03-03 00:00:00' and ts < timestamp '2025-03-31 00:00:00'
group by 1, 2 order by 1, 2;
-- dialect: clickhouse
select toDayOfWeek(ts) as day_of_week, toHour(ts) as hour_of_day,
    count(*) as requests, sum(latency_ms) / 1000 as busy_seconds
from logs
where ts >= timestamp '2025-03-03 00:00:00' and ts < timestamp '2025-03-31 00:00:00'
group by 1, 2 order by 1, 2;

-- name: load_balance
select service, host, requests, sent,
    requests / avg(requests) over (partition by service) as relative_load
from (
    select service, host, count(*) as requests, sum(bytes_out) as sent
    from logs
    where ts >= timestamp '2025-04-01 18:00:00'
    group by 1, 2
) as hosts
order by 1, 2;

-- name: object_sizes
select case when bytes_out < 1024 then 1 when bytes_out < 16384 then 16
        when bytes_out < 262144 then 256 when bytes_out < 4194304 then 4096 else 65536 end
        as under_kib,
    cache_hit, count(*) as responses, sum(bytes_out) as sent, avg(latency_ms) as mean_ms
from logs
where method = 'GET' and status = 200 and ts >= timestamp '2025-03-19 00:00:00'
group by 1, 2 order by 1, 2;
