"""Micro-batches on TensorFlow: in a graph, one `tf.while_loop` whose body is traced once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor

from ...backends import backend
from ...protocols import Model
from .runner import Job, Part, Runner, Totals, harmless, has_rows, scaled

_UNEVEN = "split_batches_needs_the_same_first_dimension_in_each_array_of_a_batch"


def _length(leaf: Any) -> Any:
    if leaf.shape[0] is not None:
        return leaf.shape[0]
    return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


def _is_rows(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


@contextmanager
def replicas_apart() -> Iterator[None]:
    """Around the tracing of a loop's body, in which replicas cannot meet."""
    try:
        yield
    except RuntimeError as error:
        if "merge_call" not in str(error):
            raise
        raise ValueError(
            "Under `split_batches`, each replica runs through its micro-batches on its own, and "
            "this model makes them meet, as a `synchronized` BatchNormalization does. Use "
            "`weigh_batches` and an accumulating optimizer."
        ) from error


@contextmanager
def watching_operations(watch: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `watch` with the type and the outputs of each operation that is run or traced."""
    from tensorflow.python.framework import op_callbacks

    def callback(kind: Any, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        watch(tf.compat.as_str(kind), outputs)

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


class TensorFlowRunner(Runner):
    def __init__(
        self, model: Model, step: Callable[..., Any], arguments: tuple[Any, ...], size: int
    ) -> None:
        super().__init__(model, step, arguments, size)
        lengths = list(map(_length, filter(has_rows, keras.tree.flatten(self.batch))))
        if len(lengths) > 1 and not all(isinstance(length, int) for length in lengths):
            tf.debugging.assert_equal(tf.stack(lengths), lengths[0], _UNEVEN.replace("_", " "))
            # XLA drops assertions, but must compile this.
            empty = tf.stack([tf.zeros([length, 0]) for length in lengths], name=_UNEVEN)
            self.rows = tf.shape(empty)[1]

    def rows_in(self, batch: Any) -> Any:
        return _length(next(filter(has_rows, keras.tree.flatten(batch))))

    def take(self, leaf: Any, start: Any, size: Any) -> Any:
        """Rows past the end repeat the last one, or are empty if `leaf` is sparse."""
        if isinstance(leaf, tf.SparseTensor):
            shape = tf.stack([tf.cast(size, tf.int64), *tf.unstack(leaf.dense_shape)[1:]])
            corner = [tf.cast(start, tf.int64)] + [0] * (len(leaf.shape) - 1)
            rows = tf.sparse.slice(leaf, corner, shape)
            rows = tf.SparseTensor(rows.indices, rows.values, shape)
        else:  # a slice would not compile under XLA, in a loop that a short batch never enters
            rows = tf.gather(leaf, tf.minimum(start + tf.range(size), self.rows - 1))
        if not isinstance(leaf, tf.RaggedTensor):
            rows.set_shape([size if isinstance(size, int) else None, *leaf.shape[1:]])
        return rows

    def fold(self, job: Job) -> Totals:
        if tf.executing_eagerly():
            return super().fold(job)
        size, rows = self.size, self.rows
        if isinstance(rows, int):
            size = min(size, rows)
            count, left = divmod(rows, size) if rows else (1, 0)
        else:
            count = tf.maximum(rows - 1, 0) // size
            left = rows - count * size
        run = tf.function(job.run, autograph=False)

        def advance(i: Tensor, totals: Totals) -> tuple[Tensor, Totals]:
            return i + 1, self.add(totals, job.take(run(self.micro_batch(i * size, size))))

        with replicas_apart():  # this also builds what is still unbuilt, which a loop cannot
            part = run.get_concrete_function(self.micro_batch(0, size)).structured_outputs
        start = (tf.constant(0), self.zeros(job, part.values))
        done, totals = tf.while_loop(lambda i, _: i < count, advance, start, parallel_iterations=1)
        if not isinstance(left, int) or left:
            with tf.control_dependencies([done]):
                totals = self.add(totals, job.take(run(self.micro_batch(count * size, left))))
        return Totals(*totals)

    def add_gradients(self, sums: dict[int, Tensor], part: Part) -> dict[int, Tensor]:
        results = {}
        for i, gradient in self.harmless_gradients(part).items():
            if not _is_rows(gradient):
                term = scaled(gradient, part.scale)
                results[i] = sums[i] + term if i in sums else term
                continue
            rows = scaled(gradient.values, part.scale)
            table = sums[i] if i in sums else tf.zeros(gradient.dense_shape, rows.dtype)
            results[i] = tf.tensor_scatter_nd_add(table, gradient.indices[:, None], rows)
        return {
            i: tf.ensure_shape(x, sums[i].shape) if i in sums else x for i, x in results.items()
        }

    def harmless_gradients(self, part: Part) -> dict[int, Tensor]:
        gradients = part.values.gradients
        if part.counts is None or not gradients:
            return gradients
        values = {i: g.values if _is_rows(g) else g for i, g in gradients.items()}

        def cleaned() -> dict[int, Tensor]:
            return {i: harmless(x, part.counts) for i, x in values.items()}

        # Only XLA makes the selection for free. Elsewhere it takes three passes.
        values = cleaned() if backend.is_atomic() else tf.cond(part.counts, lambda: values, cleaned)
        return {
            i: tf.IndexedSlices(values[i], g.indices, g.dense_shape) if _is_rows(g) else values[i]
            for i, g in gradients.items()
        }

    def map(self, predict: Callable[[Any], Any]) -> Any:
        if tf.executing_eagerly():
            return super().map(predict)
        if not self.cuts():
            return predict(self.batch)
        # A short last micro-batch is filled up, so that all outputs have one shape.
        rows, run = self.rows, tf.function(predict, autograph=False)
        size = self.size if isinstance(rows, int) else tf.minimum(self.size, rows)
        count = tf.maximum((rows + self.size - 1) // self.size, 1)

        def outputs(i: Tensor) -> list[Any]:
            leaves = keras.tree.flatten(run(self.micro_batch(i * size, size)))
            return [leaf for leaf in leaves if leaf is not None]

        like = run.get_concrete_function(self.micro_batch(0, size)).structured_outputs
        present = [leaf for leaf in keras.tree.flatten(like) if leaf is not None]
        stacks = tf.map_fn(
            outputs,
            tf.range(count),
            parallel_iterations=1,
            fn_output_signature=list(map(tf.type_spec_from_value, present)),
        )
        joined = (_merged(stack)[:rows] for stack in stacks)
        return keras.tree.pack_sequence_as(
            like, [leaf if leaf is None else next(joined) for leaf in keras.tree.flatten(like)]
        )


def _merged(stack: Any) -> Any:
    if isinstance(stack, tf.RaggedTensor):
        return stack.merge_dims(0, 1)
    shape = tf.shape(stack)
    merged = tf.reshape(stack, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))
    return tf.ensure_shape(merged, [None, *stack.shape[2:]])
