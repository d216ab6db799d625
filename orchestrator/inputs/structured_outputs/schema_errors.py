"""The error for a JSON schema that cannot be enforced, and the limit on the work for one."""

MAX_WORK_STEPS = 400_000  # a step is about a microsecond
INDISTINCT_CASES = (
    "the cases of `oneOf` cannot be told apart; use `anyOf`, or give each a `const` tag"
)


class SchemaError(Exception):
    """Part of a JSON schema is invalid, or cannot be enforced."""

    pointer: str | None = None  # the JSON pointer to that part, which `SchemaRewriter` fills in


class WorkBudget:
    """The work that may still be spent on rewriting one schema.

    It counts steps and not time, so that a schema is served or refused alike on every machine.
    """

    def __init__(self) -> None:
        self._num_steps_left = MAX_WORK_STEPS

    def spend(self, steps: int) -> None:
        """Charges some steps to the budget, and raises SchemaError if that exhausts it."""
        self._num_steps_left -= steps
        if self._num_steps_left < 0:
            raise SchemaError(
                "the schema is too complex by this point; simplify its patterns, `oneOf` and `not`"
            )
