"""Stages, optimizers, checkpoints and launch."""
