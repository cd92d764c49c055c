"""Keeping the prepared launches of an array's recent calls."""

from typing import Any, TypeVar

LATE: Any = None  # In a kernel's arguments, a word that each launch gives.

_MOST_PLANS = 64

Plan = TypeVar("Plan")


class Plans(dict[Any, Plan]):
    """A dict that starts again once it is full."""

    def add(self, key: Any, plan: Plan) -> Plan:
        if len(self) >= _MOST_PLANS:
            self.clear()
        self[key] = plan
        return plan
