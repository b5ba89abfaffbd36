"""Whole Qwen3.5, Qwen3.5-MoE and Qwen3-Next text models, as plain functions over pytrees."""

# `model.py` has the weights and `layers.py` the maths; `training.py` and `serving.py` each put them together.

from jaxkern.qwen.config import Config
from jaxkern.qwen.generation import generate, stream
from jaxkern.qwen.loading import load
from jaxkern.qwen.model import MLP, Attention, Layer, Model, MoE, init, with_moba
from jaxkern.qwen.presets import PRESETS
from jaxkern.qwen.saving import save
from jaxkern.qwen.serving import State, step
from jaxkern.qwen.sharding import partition_specs
from jaxkern.qwen.text import Tokenizer
from jaxkern.qwen.training import logits, loss

__all__ = [
    "MLP",
    "PRESETS",
    "Attention",
    "Config",
    "Layer",
    "MoE",
    "Model",
    "State",
    "Tokenizer",
    "generate",
    "init",
    "load",
    "logits",
    "loss",
    "partition_specs",
    "save",
    "step",
    "stream",
    "with_moba",
]
