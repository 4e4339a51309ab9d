"""External tables: Parquet that is read where it lies, under the datanodes' mounts."""
