CREATE TABLE t (
    l_orderkey Int64,
    l_partkey Int64,
    l_suppkey Int64,
    l_quantity Decimal(15, 2),
    l_extendedprice Decimal(15, 2),
    l_discount Decimal(15, 2),
    l_tax Decimal(15, 2),
    l_returnflag LowCardinality(String),
    l_linestatus LowCardinality(String),
    l_shipdate Date,
    l_shipmode LowCardinality(String)
) ENGINE = MergeTree ORDER BY l_orderkey;
