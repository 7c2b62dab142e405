"""Datasets and out-of-core evaluation."""
