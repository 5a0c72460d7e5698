"""The voting classifier and explainer, their certificates, audits, attacks and training."""
