"""Muon, the optimizer groups and the learning rate schedules."""

from maester.optimizers.muon import Muon

__all__ = ["Muon"]
