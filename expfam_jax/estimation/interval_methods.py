"""The kinds of confidence interval, and the check of a `method` argument."""

from collections.abc import Sequence

WALD, PROFILE, ADJUSTED = INTERVAL_METHODS = "wald", "profile", "adjusted"


def check_interval_method(method: object, supported: Sequence[str], owner: object) -> None:
    """Raise unless `method` is among those `supported` by the result `owner`."""
    if isinstance(method, str) and method in supported:
        return
    choices = " or ".join(f'"{name}"' for name in supported)
    is_known = isinstance(method, str) and method in INTERVAL_METHODS
    scope = f" for a {type(owner).__name__}" if is_known else ""
    raise ValueError(f"method must be {choices}{scope}, not {method!r}.")


def describe_interval_method(method: str) -> str:
    """The word that precedes "2.5%" in a table's header, with its trailing space."""
    return "Wald " if method == WALD else f"{method} "
