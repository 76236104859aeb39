"""Scans and their geometry: from files to slices, and back."""
