"""The classes that plug-ins build on. They import torch, so `maester.plugins` loads them late."""

from maester.config.architecture import Architecture
from maester.config.settings import IGNORED
from maester.models.family import Family, HfFormat
from maester.models.layers.attention import Attention, DotProduct
from maester.models.layers.base import Layer
from maester.models.layers.block import Block
from maester.models.layers.feed_forward import FeedForward
from maester.models.layers.footprint import Footprint
from maester.models.layers.linear import Linear
from maester.models.layers.norm import Norm
from maester.models.layers.recurrence import Recurrence
from maester.models.layers.rope import rotate
from maester.objectives.base import Needs, Objective

__all__ = [
    "IGNORED",
    "Architecture",
    "Attention",
    "Block",
    "DotProduct",
    "Family",
    "FeedForward",
    "Footprint",
    "HfFormat",
    "Layer",
    "Linear",
    "Needs",
    "Norm",
    "Objective",
    "Recurrence",
    "rotate",
]
