-- Dashboard panels to profile and tune with. The logs run from 2025-03-01 to the end of 2025-04-01.

-- name: traffic_by_hour
select date_trunc('hour', ts) as bucket, count(*) as requests, sum(bytes_out) as sent
from logs
group by 1 order by 1;

-- name: last_day_errors
select date_bin(interval '5 minutes', ts) as bucket, count(*) as requests,
    count(*) filter (where status >= 500) as failures, avg(latency_ms) as mean_ms
from logs
where ts >= timestamp '2025-04-01 00:00:00'
group by 1 order by 1;
-- dialect: duckdb
select time_bucket(interval '5 minutes', ts) as bucket, count(*) as requests,
    count(*) filter (where status >= 500) as failures, avg(latency_ms) as mean_ms
from logs
where ts >= timestamp '2025-04-01 00:00:00'
group by 1 order by 1;
-- dialect: clickhouse
select toStartOfFiveMinutes(ts) as bucket, count(*) as requests,
    countIf(status >= 500) as failures, avg(latency_ms) as mean_ms
from logs
where ts >= timestamp '2025-04-01 00:00:00'
group by 1 order by 1;

-- name: service_latency
select service, count(*) as requests, avg(latency_ms) as mean_ms, stddev(latency_ms) as spread_ms,
    min(latency_ms) as best_ms, max(latency_ms) as worst_ms, avg(upstream_ms) as upstream_mean_ms
from logs
group by 1 order by 1;
-- dialect: clickhouse
select service, count(*) as requests, avg(latency_ms) as mean_ms,
    stddevSamp(latency_ms) as spread_ms, min(latency_ms) as best_ms, max(latency_ms) as worst_ms,
    avg(upstream_ms) as upstream_mean_ms
from logs
group by 1 order by 1;

-- name: status_classes
select cast(ts as date) as day, status / 100 as class, count(*) as requests
from logs
where ts >= timestamp '2025-03-19 00:00:00'
group by 1, 2 order by 1, 2;
-- dialect: duckdb
select cast(ts as date) as day, status // 100 as class, count(*) as requests
from logs
where ts >= timestamp '2025-03-19 00:00:00'
group by 1, 2 order by 1, 2;
-- dialect: clickhouse
select toDate(ts) as day, intDiv(status, 100) as class, count(*) as requests
from logs
where ts >= timestamp '2025-03-19 00:00:00'
group by 1, 2 order by 1, 2;

-- name: top_paths
select path, count(*) as requests, sum(bytes_in + bytes_out) as traffic,
    sum(case when cache_hit then 1 else 0 end) as cached
from logs
where method in ('GET', 'HEAD') and path not like '/static/%'
group by 1 order by requests desc, 1 limit 20;

-- name: unhealthy_hosts
select host, method, count(*) as requests, max(latency_ms) as worst_ms
from logs
where (error is not null or status = 429 or latency_ms > 1000) and not service = 'admin'
group by 1, 2 order by requests desc, 1, 2 limit 25;

-- name: top_clients
select client, count(*) as requests, sum(bytes_out) as sent
from logs
group by 1 order by sent desc, 1 limit 10;

-- name: top_users
select user_id, count(*) as requests, max(ts) as last_seen
from logs
where user_id is not null and ts >= timestamp '2025-03-12 00:00:00'
group by 1 order by requests desc, 1 limit 10;

-- name: daily_users
select date_trunc('day', ts) as day, count(distinct user_id) as users
from logs
where ts >= timestamp '2025-03-26 00:00:00'
group by 1 order by 1;

-- name: anonymous_by_country
select country, count(*) as requests, count(distinct path) as paths,
    avg(clock_skew_ms) as mean_skew_ms, min(clock_skew_ms) as least_skew_ms
from logs
where user_id is null
group by 1 order by requests desc, 1 nulls last;

-- name: uploads
select count(*) as requests, sum(bytes_in - bytes_out) as net_bytes,
    avg(latency_ms - upstream_ms) as overhead_ms
from logs
where bytes_in > bytes_out and path like '%/images/%'
    and ts between timestamp '2025-03-07 09:30:00' and timestamp '2025-03-28 17:00:00';

-- name: slowest_requests
select ts, host, path, status, client, latency_ms
from logs
where status < 500
order by latency_ms desc, ts limit 20;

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

-- name: live_traffic
select date_trunc('minute', ts) as bucket, method, count(*) as requests, sum(bytes_in) as received
from logs
where ts >= timestamp '2025-04-01 21:00:00'
group by 1, 2 order by 1, 2;

-- name: weekly_availability
select service, count(*) as requests,
    avg(case when status < 500 then 100 else 0 end) as available_pct,
    count(*) filter (where status < 500 and latency_ms <= 300) as within_objective
from logs
where ts >= timestamp '2025-03-26 00:00:00' and status <> 429
group by 1 order by 1;

-- name: checkout_percentiles
select date_trunc('hour', ts) as bucket, count(*) as requests,
    percentile_cont(0.5) within group (order by latency_ms) as p50_ms,
    percentile_cont(0.95) within group (order by latency_ms) as p95_ms
from logs
where service = 'checkout' and ts >= timestamp '2025-03-30 00:00:00'
group by 1 order by 1;
-- dialect: clickhouse
select date_trunc('hour', ts) as bucket, count(*) as requests,
    quantileExactInclusive(0.5)(latency_ms) as p50_ms,
    quantileExactInclusive(0.95)(latency_ms) as p95_ms
from logs
where service = 'checkout' and ts >= timestamp '2025-03-30 00:00:00'
group by 1 order by 1;

-- name: incident_causes
select service, error, count(*) as failures, count(distinct user_id) as affected_users,
    min(ts) as first_seen
from logs
where status >= 500
    and ts >= timestamp '2025-03-20 10:00:00' and ts < timestamp '2025-03-20 16:00:00'
group by 1, 2 order by failures desc, 1, 2 limit 20;

-- name: slow_endpoints
select method, path, count(*) as requests, avg(latency_ms) as mean_ms,
    count(*) filter (where latency_ms > 500) as slow
from logs
where ts >= timestamp '2025-03-26 00:00:00' and service not in ('static', 'media')
group by 1, 2 having count(*) >= 100 order by slow desc, 1, 2 limit 25;

-- name: host_peaks
select host, max(requests) as peak_requests, avg(requests) as mean_requests, max(sent) as peak_sent
from (
    select host, date_trunc('hour', ts) as bucket, count(*) as requests, sum(bytes_out) as sent
    from logs
    where ts >= timestamp '2025-03-19 00:00:00'
    group by 1, 2
) as hourly
group by 1 order by peak_requests desc, 1 limit 20;

-- name: cache_offload
select cast(ts as date) as day, sum(case when cache_hit then bytes_out else 0 end) as from_cache,
    sum(case when cache_hit then 0 else bytes_out end) as from_origin
from logs
where service in ('static', 'media') and ts < timestamp '2025-04-01 00:00:00'
group by 1 order by 1;

-- name: sign_in_attempts
select client, country, count(*) as attempts, count(*) filter (where status in (401, 403)) as denied
from logs
where method = 'POST' and path like '%/sessions/%' and ts >= timestamp '2025-03-26 00:00:00'
group by 1, 2 order by denied desc, attempts desc, 1, 2 nulls last limit 50;

-- name: crawlers
select client, count(distinct path) as paths, count(*) as requests,
    count(*) filter (where status = 404) as not_found
from logs
where user_id is null and ts >= timestamp '2025-04-01 00:00:00'
group by 1 order by paths desc, requests desc, 1 limit 20;

-- name: days_active
select active_days, count(*) as users, sum(requests) as total_requests
from (
    select user_id, count(distinct cast(ts as date)) as active_days, count(*) as requests
    from logs
    where user_id is not null and ts >= timestamp '2025-03-05 00:00:00'
    group by 1
) as per_user
group by 1 order by 1;

-- name: version_adoption
select cast(ts as date) as day,
    case when path like '/api/v1/%' then 'v1' when path like '/api/v2/%' then 'v2' else 'v3' end
        as api_version,
    count(*) as requests
from logs
where service = 'api'
group by 1, 2 order by 1, 2;

-- name: market_growth
select country, count(*) filter (where ts >= timestamp '2025-03-24 00:00:00') as this_week,
    count(*) filter (where ts < timestamp '2025-03-24 00:00:00') as last_week
from logs
where country is not null and status < 400
    and ts >= timestamp '2025-03-17 00:00:00' and ts < timestamp '2025-03-31 00:00:00'
group by 1 order by this_week desc, 1;

-- name: firing_alerts
select host, count(*) as requests,
    cast(count(error) as double) / count(*) as failure_rate, max(latency_ms) as worst_ms
from logs
where ts >= timestamp '2025-04-01 23:00:00'
group by 1 having count(error) > 0 order by failure_rate desc, 1 limit 10;

-- name: api_apdex
select date_bin(interval '30 minutes', ts) as bucket,
    cast(sum(case when status >= 500 then 0 when latency_ms <= 50 then 2
        when latency_ms <= 200 then 1 else 0 end) as double) / (2 * count(*)) as apdex
from logs
where service = 'api' and ts >= timestamp '2025-03-29 00:00:00'
group by 1 order by 1;
-- dialect: duckdb
select time_bucket(interval '30 minutes', ts) as bucket,
    cast(sum(case when status >= 500 then 0 when latency_ms <= 50 then 2
        when latency_ms <= 200 then 1 else 0 end) as double) / (2 * count(*)) as apdex
from logs
where service = 'api' and ts >= timestamp '2025-03-29 00:00:00'
group by 1 order by 1;
-- dialect: clickhouse
select toStartOfInterval(ts, interval 30 minute) as bucket,
    cast(sum(case when status >= 500 then 0 when latency_ms <= 50 then 2
        when latency_ms <= 200 then 1 else 0 end) as double) / (2 * count(*)) as apdex
from logs
where service = 'api' and ts >= timestamp '2025-03-29 00:00:00'
group by 1 order by 1;

-- name: error_budget
select day, failures,
    1000 * cast(sum(failures) over (order by day) as double) / sum(requests) over (order by day)
        as failures_per_thousand_to_date
from (
    select cast(ts as date) as day, count(*) as requests,
        count(*) filter (where status >= 500) as failures
    from logs
    where service in ('cart', 'checkout', 'account') and ts < timestamp '2025-04-01 00:00:00'
    group by 1
) as daily
order by 1;

-- name: canary_comparison
select case when host in ('search-10', 'search-11') then 'canary' else 'stable' end as fleet,
    ts >= timestamp '2025-03-27 14:00:00' as after_release, count(*) as requests,
    avg(upstream_ms) as upstream_mean_ms, count(error) as failures
from logs
where service = 'search'
    and ts >= timestamp '2025-03-26 14:00:00' and ts < timestamp '2025-03-28 14:00:00'
group by 1, 2 order by 1, 2;

-- name: country_tail_latency
select country, count(*) as requests,
    percentile_cont(0.99) within group (order by latency_ms) as p99_ms
from logs
where country in ('US', 'DE', 'GB', 'FR', 'JP', 'BR') and method = 'GET' and status = 200
    and ts >= timestamp '2025-03-26 00:00:00'
group by 1 order by 1;
-- dialect: clickhouse
select country, count(*) as requests, quantileExactInclusive(0.99)(latency_ms) as p99_ms
from logs
where country in ('US', 'DE', 'GB', 'FR', 'JP', 'BR') and method = 'GET' and status = 200
    and ts >= timestamp '2025-03-26 00:00:00'
group by 1 order by 1;

-- name: broken_links
select path, count(*) filter (where status = 404) as not_found,
    cast(count(*) filter (where status = 404) as double) / count(*) as share
from logs
where method = 'GET' and ts >= timestamp '2025-03-19 00:00:00'
group by 1 having count(*) >= 20 order by share desc, 1 limit 30;

-- name: purchase_funnel
select count(*) as browsed, sum(carted) as added_to_cart, sum(carted * paid) as bought
from (
    select user_id, max(case when service in ('catalog', 'search') then 1 else 0 end) as looked,
        max(case when service = 'cart' and method = 'POST' then 1 else 0 end) as carted,
        max(case when service = 'checkout' and method = 'POST' then 1 else 0 end) as paid
    from logs
    where user_id is not null and status < 400 and ts >= timestamp '2025-03-19 00:00:00'
        and service in ('catalog', 'search', 'cart', 'checkout')
    group by 1
) as shoppers
where looked = 1;

-- name: audience_yesterday
select count(*) as requests, count(distinct client) as visitors, count(distinct user_id) as users,
    count(distinct country) as countries
from logs
where ts >= timestamp '2025-03-31 00:00:00' and ts < timestamp '2025-04-01 00:00:00';

-- name: feature_usage
select split_part(path, '/', 4) as feature, count(*) as requests, count(distinct user_id) as users
from logs
where service = 'account' and status between 200 and 299 and ts >= timestamp '2025-03-03 00:00:00'
group by 1 order by users desc, 1;
-- dialect: clickhouse
select splitByChar('/', path)[4] as feature, count(*) as requests, count(distinct user_id) as users
from logs
where service = 'account' and status between 200 and 299 and ts >= timestamp '2025-03-03 00:00:00'
group by 1 order by users desc, 1;

-- name: new_reviewers
select cast(first_seen as date) as day, count(*) as users
from (
    select user_id, min(ts) as first_seen
    from logs
    where service = 'reviews' and method in ('POST', 'PUT') and user_id is not null
    group by 1
) as reviewers
group by 1 order by 1;

-- name: throttled_networks
select split_part(client, '.', 1) || '.' || split_part(client, '.', 2) as network,
    count(*) as blocked, count(distinct client) as addresses
from logs
where status in (403, 429) and ts >= timestamp '2025-03-26 00:00:00'
group by 1 order by blocked desc, 1 limit 20;
-- dialect: clickhouse
select splitByChar('.', client)[1] || '.' || splitByChar('.', client)[2] as network,
    count(*) as blocked, count(distinct client) as addresses
from logs
where status in (403, 429) and ts >= timestamp '2025-03-26 00:00:00'
group by 1 order by blocked desc, 1 limit 20;

-- name: admin_changes
select user_id, client, count(*) as changes, count(*) filter (where method = 'DELETE') as deletions,
    max(ts) as last_change
from logs
where path like '/admin/%' and method not in ('GET', 'HEAD') and status < 300
    and user_id is not null and ts >= timestamp '2025-03-03 00:00:00'
group by 1, 2 order by deletions desc, changes desc, 1, 2 limit 40;

-- name: request_bursts
select client, date_trunc('minute', ts) as bucket, count(*) as requests, sum(bytes_in) as received
from logs
where ts >= timestamp '2025-04-01 12:00:00'
group by 1, 2 order by requests desc, received desc, 1, 2 limit 15;

-- name: egress_chargeback
select service,
    case when country in ('US', 'CA', 'MX') then 'north america'
        when country in ('DE', 'GB', 'FR', 'ES', 'IT', 'NL', 'PL', 'SE', 'CH', 'NO', 'IE')
        then 'europe' else 'other' end as zone,
    count(*) as requests, sum(bytes_out) / 1e9 as sent_gb
from logs
where ts >= timestamp '2025-03-01 00:00:00' and ts < timestamp '2025-04-01 00:00:00'
group by 1, 2 order by 1, 2;

-- name: api_plan_tiers
select case when calls <= 5 then 'free' when calls <= 50 then 'standard' else 'business' end
        as tier,
    count(*) as accounts, sum(calls) as billed_calls, avg(traffic) as mean_traffic
from (
    select user_id, count(*) as calls, sum(bytes_in + bytes_out) as traffic
    from logs
    where service = 'api' and user_id is not null and status < 500 and status <> 429
        and ts < timestamp '2025-04-01 00:00:00'
    group by 1
) as metered
group by 1 order by 1;

-- name: weekly_origin_load
select cast(date_trunc('week', ts) as date) as week, service, count(*) as origin_requests,
    sum(upstream_ms) / 3600000 as origin_hours, avg(bytes_out) as mean_bytes
from logs
where upstream_ms is not null
    and ts >= timestamp '2025-03-03 00:00:00' and ts < timestamp '2025-03-31 00:00:00'
group by 1, 2 order by 1, 2;
