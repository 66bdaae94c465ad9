"""Checks for what plugs in: `mg.opcheck` for an op and its kernels, and `mg.check_device` for a whole device."""

from minigrad.checks.conformance import check_device
from minigrad.checks.op import OpcheckError, opcheck

__all__ = ["OpcheckError", "check_device", "opcheck"]
