"""Sum a batch's gradients in the optimizer's buffers, which saves a copy of the model."""

from contextlib import ExitStack
from typing import Any

from ...backends import backend
from ...core.loan import Loan
from ...optimizers.accumulating import Accumulating
from ...protocols import Tensor
from ..frameworks.runner import Part, Runner
from .micro_step import Sheet


def may_borrow(optimizer: Any, runner: Runner, loss_sums: bool) -> bool:
    return (
        isinstance(optimizer, Accumulating)
        # Others' code must get the gradients themselves.
        and type(optimizer).apply is Accumulating.apply
        and type(optimizer).stateless_apply is Accumulating.stateless_apply
        and (optimizer.reduction == "mean" or loss_sums)
        and not runner.is_spread()
        and Loan.is_safe(optimizer._window, optimizer._state.chosen_steps)
    )


class Borrower(ExitStack):
    """Serves one batch. The loan ends with its block."""

    def __init__(self, optimizer: Accumulating, runner: Runner, sheet: Sheet) -> None:
        super().__init__()
        self._optimizer, self._runner, self._sheet = optimizer, runner, sheet
        self.loan: Loan | None = None
        self._is_in_place = True

    def _open(self) -> Loan:
        """The variables are known only once the step has run, or has been traced."""
        if self.loan is None:
            self._optimizer.build(self._sheet.variables)
            self.loan = self.enter_context(Loan(self._optimizer._window, self._sheet.variables))
        return self.loan

    def expect_a_stream(self) -> bool:
        """For the stock step: whether `take` is to get each gradient during the backward pass."""
        if self._runner.streams and self._optimizer.built:
            self._sheet.variables = self._runner.model.trainable_weights
            self._open()  # in this thread: on an accelerator, that pass runs in another
            return True
        return False

    def start(self, places: list[int]) -> dict[int, Tensor]:
        if not places:
            return {}
        if backend.is_atomic():
            self._is_in_place = False
            return self._open().borrow(places, self._sheet.unit)
        self._open().clear(places)
        return {}

    def take(self, part: Part) -> Part:
        if not (self._is_in_place and part.values.gradients):
            return part
        self._open().add(self._runner.harmless_gradients(part), part.scale * self._sheet.unit)
        return part._replace(values=part.values._replace(gradients={}))

    def finish(self, sums: dict[int, Tensor]) -> None:
        if self.loan:
            self.loan.give_back(sums, self._sheet.unit)
