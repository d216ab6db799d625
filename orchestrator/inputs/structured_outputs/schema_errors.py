"""How the rewriting of a JSON schema fails: with the place at fault, and before it has taken long."""

MAX_WORK = 400_000  # in steps of about a microsecond each
INDISTINCT_CASES = (
    "the cases of `oneOf` cannot be told apart; use `anyOf`, or give each a `const` tag"
)


class SchemaError(Exception):
    """Part of a JSON schema is wrong, or cannot be enforced. `place` is a JSON pointer, filled in on the way up."""

    place: str | None = None


class WorkBudget:
    """Counts steps and not time, so that a schema is served or refused alike on every machine."""

    def __init__(self) -> None:
        self._left = MAX_WORK

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise SchemaError(
                "the schema is too complex by this point; simplify its patterns, `oneOf` and `not`"
            )
