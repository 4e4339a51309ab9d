-- Every kind of layout, so that the joins are a mix of local, broadcast and shuffled ones.

CREATE TABLE region (
    r_regionkey BIGINT NOT NULL,
    r_name TEXT NOT NULL,
    r_comment TEXT NOT NULL
) REPLICATED;

CREATE TABLE nation (
    n_nationkey BIGINT NOT NULL,
    n_name TEXT NOT NULL,
    n_regionkey BIGINT NOT NULL,
    n_comment TEXT NOT NULL
) REPLICATED;

CREATE TABLE supplier (
    s_suppkey BIGINT NOT NULL,
    s_name TEXT NOT NULL,
    s_address TEXT NOT NULL,
    s_nationkey BIGINT NOT NULL,
    s_phone TEXT NOT NULL,
    s_acctbal DECIMAL(15, 2) NOT NULL,
    s_comment TEXT NOT NULL
) REPLICATED;

CREATE TABLE customer (
    c_custkey BIGINT NOT NULL,
    c_name TEXT NOT NULL,
    c_address TEXT NOT NULL,
    c_nationkey BIGINT NOT NULL,
    c_phone TEXT NOT NULL,
    c_acctbal DECIMAL(15, 2) NOT NULL,
    c_mktsegment TEXT NOT NULL,
    c_comment TEXT NOT NULL
) WITH (number_of_replicas = 0);

CREATE TABLE part (
    p_partkey BIGINT NOT NULL,
    p_name TEXT NOT NULL,
    p_mfgr TEXT NOT NULL,
    p_brand TEXT NOT NULL,
    p_type TEXT NOT NULL,
    p_size INT NOT NULL,
    p_container TEXT NOT NULL,
    p_retailprice DECIMAL(15, 2) NOT NULL,
    p_comment TEXT NOT NULL
) CLUSTERED BY (p_partkey) INTO {shards} SHARDS WITH (number_of_replicas = 0);

CREATE TABLE partsupp (
    ps_partkey BIGINT NOT NULL,
    ps_suppkey BIGINT NOT NULL,
    ps_availqty INT NOT NULL,
    ps_supplycost DECIMAL(15, 2) NOT NULL,
    ps_comment TEXT NOT NULL
) CLUSTERED BY (ps_partkey) INTO {shards} SHARDS WITH (number_of_replicas = 0);

CREATE TABLE orders (
    o_orderkey BIGINT NOT NULL,
    o_custkey BIGINT NOT NULL,
    o_orderstatus TEXT NOT NULL,
    o_totalprice DECIMAL(15, 2) NOT NULL,
    o_orderdate DATE NOT NULL,
    o_orderpriority TEXT NOT NULL,
    o_clerk TEXT NOT NULL,
    o_shippriority INT NOT NULL,
    o_comment TEXT NOT NULL
) PARTITION BY RANGE (o_orderkey) ({ranges}) WITH (number_of_replicas = 0);

CREATE TABLE lineitem (
    l_orderkey BIGINT NOT NULL,
    l_partkey BIGINT NOT NULL,
    l_suppkey BIGINT NOT NULL,
    l_linenumber INT NOT NULL,
    l_quantity DECIMAL(15, 2) NOT NULL,
    l_extendedprice DECIMAL(15, 2) NOT NULL,
    l_discount DECIMAL(15, 2) NOT NULL,
    l_tax DECIMAL(15, 2) NOT NULL,
    l_returnflag TEXT NOT NULL,
    l_linestatus TEXT NOT NULL,
    l_shipdate DATE NOT NULL,
    l_commitdate DATE NOT NULL,
    l_receiptdate DATE NOT NULL,
    l_shipinstruct TEXT NOT NULL,
    l_shipmode TEXT NOT NULL,
    l_comment TEXT NOT NULL
) PARTITION BY RANGE (l_orderkey) ({ranges}) WITH (number_of_replicas = 0);
