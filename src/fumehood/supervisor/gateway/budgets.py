"""Spends from shared budgets for a broker. Their limits come from the policy, never from the request."""

from decimal import Decimal

from fumehood.authority.amounts import Charge, OverBudgetError
from fumehood.authority.ledger import Ledger
from fumehood.ipc.gateway import control
from fumehood.policy import Policy


class SharedBudgets:
    """Every call blocks."""

    def __init__(self, state: str, policy: Policy) -> None:
        self.ledger = Ledger(state)
        self.budgets = {budget.name: budget for budget in policy.budgets if budget.scope == "shared"}
        self.refundable: dict[tuple[str, int], Decimal] = {}  # the latest receipts

    def spend(self, request: control.Spend) -> control.Spent:
        charges = [
            Charge(
                name,
                "shared",
                Decimal(str(self.budgets[name].max)),
                self.budgets[name].window,
                Decimal(amount),
            )
            for name, amount in request.amounts
        ]
        try:
            if not request.take:
                self.ledger.look(charges)
                return control.Spent()
            totals, receipt = self.ledger.reserve(charges)
        except OverBudgetError as error:
            return control.Spent(over=(error.charge.name, error.spent))
        self.refundable |= {(name, moment): amount for name, moment, amount in receipt}
        for key in list(self.refundable)[:-4096] if len(self.refundable) > 8192 else ():
            self.refundable.pop(key, None)
        return control.Spent(None, totals, receipt)

    def refund(self, request: control.Refund) -> None:
        """Only what this sandbox has taken, and only once."""
        self.ledger.refund(
            [(name, moment, self.refundable.pop((name, moment))) for name, moment in request.receipt]
        )
