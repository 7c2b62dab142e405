"""Kernel calls: argument validation, shape inference, dispatch and caches."""
