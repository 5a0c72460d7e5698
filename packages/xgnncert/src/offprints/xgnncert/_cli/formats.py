"""The formats of what the commands store and print as JSON."""

from offprints.shared.io.formats import Format

_STACK = ["offprints-xgnncert", "torch", "torch-geometric"]
MODEL = Format("xgnncert/model", 2, _STACK)
EXPLANATIONS = Format("xgnncert/explain", 2, _STACK)
MOTIF_REPORT = Format("xgnncert/motif-report", 1, _STACK)
DEMO = Format("xgnncert/demo", 1, _STACK)
VERDICT = Format("xgnncert/verify", 2, _STACK[:1])
EXPLANATIONS_FILE = "explain.json"
