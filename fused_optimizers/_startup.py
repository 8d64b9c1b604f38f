"""What the package must know before it imports Keras."""

import os
import sys
from pathlib import Path


def started_as_command() -> bool:
    """Tell whether this process is `fused-optimizers` or `python -m fused_optimizers`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python leaves this placeholder while it imports the module's package.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "fused_optimizers"
    return Path(program).stem == "fused-optimizers"


def require_keras_3() -> None:
    """Raise an `ImportError` that names the remedy unless Keras 3 is the Keras in use."""
    needed = "fused_optimizers needs Keras 3 (3.10 or later)"
    legacy = os.environ.get("TF_USE_LEGACY_KERAS", "")
    if legacy.lower() in ("1", "true"):
        raise ImportError(
            f"{needed}, but TF_USE_LEGACY_KERAS={legacy} makes `tf.keras` the tf_keras package "
            "(Keras 2), whose models cannot use a Keras 3 optimizer. Unset the variable."
        )
    import keras

    version = getattr(keras, "__version__", "2")
    if tuple(int(part) for part in version.split(".")[:2]) < (3, 10):
        raise ImportError(
            f"{needed}; Keras 2 and tf_keras are not supported. Found keras {version}. "
            "Run: pip install --upgrade 'keras>=3.10'"
        )
