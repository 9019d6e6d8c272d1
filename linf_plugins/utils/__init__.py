"""Errors, files, and the parsing of settings."""
