"""Compares Wingmate with DuckDB on tables, layouts and queries that a seed determines.

The generator stays inside the dialect that both share. It writes no query that could overflow or
divide by zero, since engines may differ in which rows they evaluate, so every error is a mismatch.
"""
