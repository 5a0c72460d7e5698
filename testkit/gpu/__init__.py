"""`python -m testkit.gpu`, and what the packages' `benchmarks/gpu.py` have in common."""
