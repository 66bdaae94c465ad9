"""Tracing a call."""
