"""Atomic writes, serialization, format migrations and downloads."""
