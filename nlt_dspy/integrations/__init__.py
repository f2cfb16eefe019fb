"""Narrowing inside other agent frameworks."""
