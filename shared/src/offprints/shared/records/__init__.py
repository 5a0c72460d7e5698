"""One reader for users' CSV, TSV, JSON, JSON Lines and Parquet files, as people save them."""

from ._column import read_column
from ._numbers import column_numbers
from ._read import Record, read_records
from ._table import column_name
from ._text import read_text

__all__ = ["Record", "column_name", "column_numbers", "read_column", "read_records", "read_text"]
