"""Annotation formats, duplicate detection and splits. Imports no torch."""
