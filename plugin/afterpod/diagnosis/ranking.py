"""The one ordering of a log's candidates. The first criterion on which two differ decides."""

from collections.abc import Callable

from afterpod.diagnosis.candidates import Role, Strength
from afterpod.diagnosis.features import Features


def is_eligible(each: Features) -> bool:
    """Whether it may be the diagnosis."""
    return each.stands and is_plausible(each) and not each.is_outside


def is_plausible(each: Features) -> bool:
    """Whether it may at least be shown as a guess."""
    return not (each.error.role in Role.EMPTY or each.is_routine or each.is_overtaken)


# More is better.
CRITERIA: dict[str, Callable[[Features], int]] = {
    "is eligible": is_eligible,
    "says more of a failed check": lambda each: each.failed_check,
    "is a surer check": lambda each: bool(each.failed_check) and each.error.certain,
    "is the first such check": lambda each: -each.error.start if each.failed_check else 0,
    "is no summary": lambda each: not each.is_summary,
    "is no consequence": lambda each: not each.is_consequence,
    "has an error's format or level": lambda each: each.error.strength > Strength.HINT,
    "was not survived": lambda each: not each.survived,
    "names the child that failed": lambda each: each.error.role is Role.WRAPPER,
    "is a crash, or else a trace": lambda each: max(each.error.strength, Strength.REPORTED),
    "has error words": lambda each: each.error.strength > Strength.NEUTRAL,
    "is nearer the end": lambda each: -each.distance,
    "has a stronger form": lambda each: each.error.strength,
    "came first": lambda each: -each.error.end,
}


def ranked(described: list[Features]) -> list[Features]:
    """Order the plausible candidates, best first."""
    plausible = filter(is_plausible, described)
    return sorted(plausible, key=lambda each: [-score(each) for score in CRITERIA.values()])
