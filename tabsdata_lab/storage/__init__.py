"""The catalog and the Parquet parts."""
