"""Readers that yield items, writers, and atomic publishing."""
