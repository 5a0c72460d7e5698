"""One reader for users' CSV, TSV, JSON, JSON Lines and Parquet files, as people save them."""

from ._read import Record, read_records
from ._text import read_text

__all__ = ["Record", "read_records", "read_text"]
