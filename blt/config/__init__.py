"""Configs: their schema, the classes that they name, and a command's keys."""
