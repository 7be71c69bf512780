"""The cases of the calls on a paged cache."""

from foveal.check.case import Case
from foveal.check.paged import append_case, attention_cases, extend_case, select_cases, token_cases


def all_cases() -> list[Case]:
    families = (attention_cases, select_cases, token_cases, append_case, extend_case)
    return [case for family in families for case in family.all_cases()]
