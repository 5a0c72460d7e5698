"""One reader for users' CSV, TSV, JSON, JSON Lines and Parquet files, as people save them.

These names give a row at a time. For large tables of numbers, see `columns.read_columns`.
"""

from .numbers import column_numbers
from .record import Record, column_name
from .rows import iter_records, read_column, read_records

__all__ = ["Record", "column_name", "column_numbers", "iter_records", "read_column", "read_records"]
