"""Choices that both the functions and the flags take. It is light, for `--help` to import."""

from typing import Literal

Mode = Literal["two-step", "only-words", "no-words", "one-step", "random"]
Control = Literal["synonyms", "paraphrase", "none"]
