"""Benchmarks of Wingmate beside DuckDB and ClickHouse. Start them with `bench/run`."""
