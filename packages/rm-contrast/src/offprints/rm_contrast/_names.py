"""The choices that both the library and its command name. Nothing here is slow to import."""

from typing import Literal

Side = Literal["chosen", "rejected"]
Mode = Literal["two-step", "only-words", "no-words", "one-step", "random"]
Control = Literal["synonyms", "paraphrase", "none"]
Frame = Literal["auto", "chat", "pair", "plain", "response"]
Dtype = Literal["float32", "bfloat16", "float16"]

SIDES: tuple[Side, Side] = ("chosen", "rejected")
