"""The paper's scores, as pure functions of arrays."""
