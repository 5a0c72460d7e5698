"""One reader for users' CSV, TSV, JSON, JSON Lines and Parquet files, as people save them."""

from ._read import Record, read_records
from ._table import column_name
from ._text import read_text

__all__ = ["Record", "column_name", "read_records", "read_text"]
