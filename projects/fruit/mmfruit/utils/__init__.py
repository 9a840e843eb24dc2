"""Atomic writes, work directories, logging, progress, text tables and HTML."""
