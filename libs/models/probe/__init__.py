"""The probe: running a small copy of an architecture to find the fastest way to train it with the right gradient."""

from libs.models.probe.findings import Findings, Path, probe
from libs.models.probe.skeleton import build_skeleton

__all__ = ["Findings", "Path", "build_skeleton", "probe"]
