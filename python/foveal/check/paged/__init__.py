"""The cases of the calls on a paged cache."""

from foveal.check.case import Case
from foveal.check.paged import append_case, attention_cases, select_cases


def all_cases() -> list[Case]:
    return [*attention_cases.all_cases(), *select_cases.all_cases(), *append_case.all_cases()]
