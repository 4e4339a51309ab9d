CREATE TABLE logs (
    ts TIMESTAMP NOT NULL,
    -- 10 values.
    service TEXT NOT NULL,
    -- 200 values.
    host TEXT NOT NULL,
    method TEXT NOT NULL,
    -- 4,000 values, of which a few take most requests.
    path TEXT NOT NULL,
    status SMALLINT NOT NULL,
    -- A million addresses.
    client TEXT NOT NULL,
    -- 30 values; NULL when unknown.
    country TEXT,
    -- Two million keys spread over all 64 bits; NULL when signed out.
    user_id BIGINT,
    bytes_in INT NOT NULL,
    bytes_out BIGINT NOT NULL,
    latency_ms DOUBLE NOT NULL,
    -- NULL when the cache answered.
    upstream_ms DOUBLE,
    -- The client's clock minus the server's, so half are negative.
    clock_skew_ms INT NOT NULL,
    cache_hit BOOLEAN NOT NULL,
    -- NULL unless the status is 500 or more.
    error TEXT
) PARTITION BY RANGE (ts) ({ranges}) WITH (number_of_replicas = 0);
