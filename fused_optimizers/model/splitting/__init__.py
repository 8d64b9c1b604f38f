"""`split_batches`: a Keras step stays the large batch, and is cut into micro-batches inside."""

from .api import Split as Split
from .api import split_batches as split_batches
