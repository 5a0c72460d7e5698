"""Models and scorers for a live audit: Transformers, servers and SacreBLEU."""
