-- Makes rows $first to $stop of the logs, in DuckDB. Every value is a function of the row number,
-- so the data is the same on every run, whatever the number of threads.
with draws as (
    -- Independent and uniform in [0, 1).
    select
        (i + hash(16 * i) / 2 ** 64) * {days} / {rows} as elapsed_days,
        hash(16 * i + 1) / 2 ** 64 as u_path,
        hash(16 * i + 2) / 2 ** 64 as u_host,
        hash(16 * i + 3) / 2 ** 64 as u_method,
        hash(16 * i + 4) / 2 ** 64 as u_status,
        hash(16 * i + 5) / 2 ** 64 as u_client,
        hash(16 * i + 6) / 2 ** 64 as u_user,
        hash(16 * i + 7) / 2 ** 64 as u_in,
        hash(16 * i + 8) / 2 ** 64 as u_out,
        hash(16 * i + 9) / 2 ** 64 as u_edge,
        hash(16 * i + 10) / 2 ** 64 as u_upstream,
        hash(16 * i + 11) / 2 ** 64 as u_skew,
        hash(16 * i + 12) / 2 ** 64 as u_cache,
        hash(16 * i + 13) / 2 ** 64 as u_error
    from range($first, $stop) as numbers(i)
), requests as (
    select *,
        -- Powers of a uniform draw skew it: the top path gets 6% of the requests.
        floor(4000 * u_path * u_path * u_path)::int as path_no,
        path_no % 10 as service_no,
        floor({rows} / 40 * u_client * u_client)::bigint as client_no,
        -- An odd factor permutes the 32-bit numbers, so each client has an address of its own.
        (client_no + 1) * 2654435761 % 4294967296 as address,
        hash(client_no + (1::bigint << 40)) / 2 ** 64 as u_country,
        -- Two users share each address.
        hash(2 * client_no + (u_user < 0.6)::int + (1::bigint << 41)) as user_hash,
        ['api', 'static', 'search', 'catalog', 'media', 'account', 'cart', 'checkout', 'reviews',
            'admin'][service_no + 1] as service,
        u_method < 0.8 and u_status < 0.9 and u_cache < 0.7 - 0.07 * service_no as cache_hit,
        case when not cache_hit
            then round((8 + 3 * service_no) * (u_upstream / (1.00001 - u_upstream)) ** 0.55, 3)
        end as upstream_ms
    from draws
)
select
    -- Rises with the row number, four times as densely at noon as at midnight.
    timestamp '{start}' + to_microseconds(
        ((elapsed_days + 0.6 * sin(2 * pi() * elapsed_days) / (2 * pi())) * 86400e6)::bigint) as ts,
    service,
    service || '-' || (10 + floor(20 * u_host)::int) as host,
    case when u_method < 0.8 then 'GET' when u_method < 0.93 then 'POST'
        when u_method < 0.97 then 'PUT' when u_method < 0.99 then 'HEAD' else 'DELETE'
    end as method,
    '/' || service || '/v' || (1 + path_no // 10 % 3) || '/'
        || ['items', 'users', 'orders', 'images', 'sessions', 'reports', 'export'][1 + path_no % 7]
        || '/' || path_no as path,
    case when u_status < 0.82 then 200 when u_status < 0.9 then 304 when u_status < 0.92 then 204
        when u_status < 0.935 then 302 when u_status < 0.965 then 404 when u_status < 0.975 then 401
        when u_status < 0.98 then 403 when u_status < 0.985 then 429 when u_status < 0.993 then 500
        when u_status < 0.997 then 502 else 503
    end::smallint as status,
    concat(address >> 24, '.', (address >> 16) & 255, '.', (address >> 8) & 255, '.', address & 255)
        as client,
    case when u_country < 0.97 then
        ['US', 'IN', 'DE', 'GB', 'BR', 'JP', 'FR', 'CA', 'ID', 'MX', 'ES', 'IT', 'AU', 'KR', 'NL',
            'PL', 'TR', 'SE', 'AR', 'ZA', 'NG', 'VN', 'CH', 'SG', 'EG', 'NO', 'CL', 'IE', 'KE', 'NZ'
        ][1 + floor(30 * (u_country / 0.97) ** 3)::int]
    end as country,
    case when u_user >= 0.2 then (user_hash >> 1)::bigint * (1 - 2 * (user_hash & 1)::bigint)
    end as user_id,
    (200 + case when method in ('POST', 'PUT') then exp(12 * u_in) else 600 * u_in end)::int
        as bytes_in,
    case when status in (204, 304) or method = 'HEAD' then 0 else exp(5 + 11 * u_out * u_out)
    end::bigint as bytes_out,
    0.2 - 2 * ln(1.000001 - u_edge) + coalesce(upstream_ms, 0) as latency_ms,
    upstream_ms,
    (400 * ln((u_skew + 1e-6) / (1.000001 - u_skew)))::int as clock_skew_ms,
    cache_hit,
    case when status >= 500 then
        ['upstream timeout', 'connection refused', 'connection reset', 'database timeout',
            'out of memory', 'circuit open', 'bad upstream response', 'unhandled exception'
        ][1 + floor(8 * u_error * u_error)::int]
    end as error
from requests
