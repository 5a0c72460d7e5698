"""The paper's trace and clustering, the baselines and the metrics. None knows of a model."""
