"""Helpers that every other subpackage may use: errors, files, modules, the process, and the parsing of settings."""
