-- name: count_between
select count(*) from t where l_partkey between 42 and 1000000;

-- name: group_7
select l_shipmode, count(*) c from t group by 1 order by c desc;

-- name: q6
select sum(l_extendedprice * l_discount) as revenue
from t
where l_shipdate >= date '1994-01-01'
    and l_shipdate < date '1994-01-01' + interval '1' year
    and l_discount between 0.06 - 0.01 and 0.06 + 0.01
    and l_quantity < 24;
-- dialect: clickhouse
-- Its literals are floats, and 0.06 + 0.01 falls short of 0.07.
select sum(l_extendedprice * l_discount) as revenue
from t
where l_shipdate >= date '1994-01-01'
    and l_shipdate < date '1994-01-01' + interval '1' year
    and l_discount between toDecimal64('0.05', 2) and toDecimal64('0.07', 2)
    and l_quantity < 24;

-- name: q1
select l_returnflag, l_linestatus,
    sum(l_quantity) as sum_qty,
    sum(l_extendedprice) as sum_base_price,
    sum(l_extendedprice * (1 - l_discount)) as sum_disc_price,
    sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) as sum_charge,
    avg(l_quantity) as avg_qty,
    avg(l_extendedprice) as avg_price,
    avg(l_discount) as avg_disc,
    count(*) as count_order
from t
where l_shipdate <= date '1998-12-01' - interval '90' day
group by l_returnflag, l_linestatus
order by l_returnflag, l_linestatus;

-- name: group_2500
select l_shipdate, sum(l_extendedprice) s, count(*) c from t group by 1 order by 1;

-- name: group_100k
select l_suppkey, sum(l_extendedprice) s from t group by 1 order by s desc, 1 limit 10;

-- name: group_2m
select l_partkey, sum(l_quantity) s from t group by 1 order by s desc, 1 limit 10;

-- name: group_sorted
select l_orderkey, sum(l_quantity) s from t group by 1 order by s desc, 1 limit 10;

-- name: distinct
select l_shipmode, count(distinct l_suppkey) d from t group by 1 order by 1;
