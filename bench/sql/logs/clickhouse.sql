CREATE TABLE logs (
    ts DateTime64(6, 'UTC'),
    service LowCardinality(String),
    host LowCardinality(String),
    method LowCardinality(String),
    path LowCardinality(String),
    status Int16,
    client String,
    country LowCardinality(Nullable(String)),
    user_id Nullable(Int64),
    bytes_in Int32,
    bytes_out Int64,
    latency_ms Float64,
    upstream_ms Nullable(Float64),
    clock_skew_ms Int32,
    cache_hit Bool,
    error LowCardinality(Nullable(String))
) ENGINE = MergeTree ORDER BY ts;
