"""Evaluation logs: those of lm-evaluation-harness, Inspect and promptfoo, and plain tables."""
