"""Layers that know nothing of whole models."""
