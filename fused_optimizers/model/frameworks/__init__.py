"""The active framework's side of the model tools. Only that framework is imported."""

from importlib import import_module

import keras

from .base import Framework

framework: Framework = import_module(f"{__name__}.{keras.backend.backend()}").framework
