"""Micro-batches on TensorFlow: in a graph, one `tf.while_loop` whose body is traced once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import keras
import tensorflow as tf
from tensorflow import Tensor

from ... import compat
from ..base import loop
from ..base.loop import Contribution, LoopBody, LoopResult, Schedule, Section
from ..base.tensors import Tensors, has_rows
from .optimizer import backend

# Whether XLA gets each loop's body by itself, in a graph that it does not compile.
COMPILES_BODIES = ContextVar("compiles_bodies", default=False)
_UNEVEN = "split_batches_needs_the_same_first_dimension_in_each_array_of_a_batch"


def _length(leaf: Any) -> Any:
    if leaf.shape[0] is not None:
        return leaf.shape[0]
    return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]


@contextmanager
def _replicas_apart() -> Iterator[None]:
    """Reword the error of a layer that makes replicas meet inside a loop's body."""
    try:
        yield
    except RuntimeError as error:
        if "merge_call" not in str(error):
            raise
        raise ValueError(
            "Under `split_batches`, each replica runs through its micro-batches on its own, and "
            "this model makes them meet. If a `synchronized` BatchNormalization does, leave out "
            "`whole_batch_loss=False`. Otherwise use an accumulating optimizer."
        ) from error


def _once_there_is(tensors: Any, start: Any) -> Tensor:
    """Delay a micro-batch's start. A graph runs whatever it can, so two would hold memory."""
    with backend.after(*tf.nest.flatten(tensors, expand_composites=True)):
        return tf.identity(start)


def _made_when_needed(zeros: Tensors, start: Tensor) -> Tensors:
    """Make these zeros at run time. A graph would keep each constant for good, and copy it."""
    zero = tf.debugging.check_numerics(tf.cast(start, "float32"), "")  # which nothing folds
    return {key: tf.fill(x.shape, tf.cast(zero, x.dtype)) for key, x in zeros.items()}


def _invariant(leaf: Any) -> Any:
    """Return the shape that a loop's variable keeps. Only a ragged one grows."""
    if not isinstance(leaf, tf.RaggedTensor):
        return leaf.shape
    shape = [None, *leaf.shape[1:]]
    return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)


class Loop(loop.Loop):
    def __init__(self, batch: Any, size: int, schedule: Schedule | None = None) -> None:
        super().__init__(batch, size, schedule)
        lengths = list(map(_length, filter(has_rows, keras.tree.flatten(self.batch))))
        if len(lengths) > 1 and not all(isinstance(length, int) for length in lengths):
            tf.debugging.assert_equal(tf.stack(lengths), lengths[0], _UNEVEN.replace("_", " "))
            # XLA drops assertions, but must compile this.
            empty = tf.stack([tf.zeros([length, 0]) for length in lengths], name=_UNEVEN)
            self.rows = tf.shape(empty)[1]

    @staticmethod
    def rows_in(batch: Any) -> Any:
        return _length(next(filter(has_rows, keras.tree.flatten(batch))))

    def take(self, leaf: Any, start: Any, size: Any) -> Any:
        """Take rows. Those past the end repeat the last one, or are empty if `leaf` is sparse."""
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

    def concatenate(self, parts: Sequence[Any]) -> Any:
        is_sparse = isinstance(parts[0], tf.SparseTensor)
        return tf.sparse.concat(0, parts) if is_sparse else tf.concat(parts, 0)

    # The loop

    def _scan(self, body: LoopBody, state: Tensors, sections: list[Section] | None) -> LoopResult:
        if tf.executing_eagerly():
            return super()._scan(body, state, sections)
        size, rows = self.size, self.rows
        if isinstance(rows, int):
            size = min(size, rows)
            count, left = divmod(rows, size) if rows else (1, 0)
        else:
            count = tf.maximum(rows - 1, 0) // size
            left = rows - count * size
        # A variable as an argument would be another one inside, without its gradient.
        given = {key: x for key, x in state.items() if isinstance(x, tf.Tensor)}

        @cache
        def compiled(scope: Callable[[], Any]) -> Any:
            @tf.function(autograph=False, jit_compile=COMPILES_BODIES.get() or None)
            def run(given: Tensors, micro_batch: Any) -> Contribution:
                # Not every layer's name is valid at the root.
                with tf.name_scope("micro_batch"), scope():
                    return body.run({**state, **given}, micro_batch)

            return run

        with _replicas_apart():  # this also builds what is still unbuilt, which a loop cannot
            traced = compiled(nullcontext).get_concrete_function(given, self.micro_batch(0, size))
        like = traced.structured_outputs

        def advance(so_far: LoopResult, start: Any, of: Section, after: Any = None) -> LoopResult:
            micro_batch = self._after_the_loop(self.micro_batch(start, of.size), after)
            part = compiled(of.scope)(given | so_far.changes, micro_batch)
            rows = {k: self._write(so_far.rows.get(k), x, start) for k, x in part.rows.items()}
            changes = {
                k: tf.ensure_shape(part.changes[k], x.shape) for k, x in so_far.changes.items()
            }
            return LoopResult(body.add(so_far.totals, part), rows, changes)

        def repeat(so_far: LoopResult, first: Any, section: Section) -> tuple[Tensor, LoopResult]:
            start = (tf.constant(0), so_far)
            return tf.while_loop(
                lambda i, _: i < section.number,
                lambda i, so_far: (i + 1, advance(so_far, first + i * section.size, section)),
                start,
                tf.nest.map_structure(_invariant, start),
                parallel_iterations=1,
            )

        changes = {
            key: given[key] if key in given else body.first_value(key, x)
            for key, x in like.changes.items()
        }
        so_far = LoopResult(body.first_totals(like.values), {}, changes)
        offset = _once_there_is(self.batch, 0)  # for a gradient, the batch holds the cotangents
        if backend.is_deferred():
            so_far.totals.gradients.update(_made_when_needed(so_far.totals.gradients, offset))
        if (sections or isinstance(rows, int)) and all(map(_has_known_rows, like.rows.values())):
            so_far.rows.update({key: self._blank(x) for key, x in like.rows.items()})
        elif like.rows:  # the one micro-batch that may be short comes first, and gives the shapes
            if isinstance(left, int) and not left:
                count, left = count - 1, size
            so_far = advance(so_far, offset, Section(1, left))
            offset, left, sections = _once_there_is(so_far, left), 0, None
        for section in sections or [Section(count, size)]:
            done, so_far = repeat(so_far, offset, section)
            # Through `done`, each section waits for the last. A graph would run them all at once.
            offset += (done if sections else section.number) * section.size
        if not sections and (not isinstance(left, int) or left):
            with tf.control_dependencies([done]):
                so_far = advance(so_far, offset, Section(1, left), done)
        return so_far

    def _after_the_loop(self, micro_batch: Any, after: Tensor | None) -> Any:
        """Make the last rows wait for the loop, or XLA merges a cut call's two runs of them."""
        if after is None or not backend.is_atomic():
            return micro_batch

        def behind_the_loop(leaf: Any) -> Any:
            is_dense = isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating
            return compat.xla_barrier(leaf, after)[0] if is_dense else leaf

        return keras.tree.map_structure(behind_the_loop, micro_batch)

    def _blank(self, like: Tensor) -> Tensor:
        if _has_known_rows(like) and isinstance(self.rows, int):
            return tf.zeros([self.rows, *like.shape[1:]], like.dtype)
        blank = tf.zeros(tf.concat([[self.rows], tf.shape(like)[1:]], 0), like.dtype)
        return tf.ensure_shape(blank, [tf.get_static_value(self.rows), *like.shape[1:]])

    def _write(self, whole: Any, rows: Any, start: Any) -> Any:
        if isinstance(rows, tf.RaggedTensor):
            return rows if whole is None else tf.concat([whole, rows], 0)
        whole = self._blank(rows) if whole is None else whole
        places = (start + tf.range(_length(rows)))[:, None]
        return tf.ensure_shape(tf.tensor_scatter_nd_update(whole, places, rows), whole.shape)

    def repeat(self, advance: Callable[[Any], tuple[Any, Any]], value: Any, times: int) -> Any:
        if tf.executing_eagerly():
            return super().repeat(advance, value, times)

        def body(i: Tensor, value: Any, _: Tensor) -> tuple[Any, ...]:
            new, is_done = advance(value)
            kept = tf.nest.map_structure(lambda x, old: tf.ensure_shape(x, old.shape), new, value)
            return i + 1, kept, tf.convert_to_tensor(is_done)

        def goes_on(i: Tensor, _: Any, is_done: Tensor) -> Tensor:
            return (i < times) & ~is_done

        return tf.while_loop(goes_on, body, (0, value, False), parallel_iterations=1)[1]


def _has_known_rows(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and bool(x.shape[1:].is_fully_defined())
