"""The errors for what a saved file omits."""

from typing import NoReturn

# The level of the intervals that printouts and frames show, which a file therefore holds.
PRINTED_LEVEL = 0.95
ROWS = "the training rows"


def raise_missing(feature: str, requirement: str = ROWS, remedy: str = "") -> NoReturn:
    raise ValueError(
        f"{feature} needs {requirement}, which a result from ef.load does not have. "
        f"{remedy or 'Fit the model again to compute it.'}"
    )


def is_printed_level(level: object) -> bool:
    """False for a traced level."""
    return isinstance(level, float) and level == PRINTED_LEVEL
