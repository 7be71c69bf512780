"""The cases of the calls on a latent cache."""

from foveal.check.case import Case
from foveal.check.latent import append_case, attention_cases


def all_cases() -> list[Case]:
    return [*attention_cases.all_cases(), *append_case.all_cases()]
