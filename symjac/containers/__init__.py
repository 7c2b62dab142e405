"""Readers for the containers that users hold numbers in."""
