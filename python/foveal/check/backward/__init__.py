"""The cases of the backward passes."""

from foveal.check.backward import attention_cases, delta_cases, video_cases
from foveal.check.case import Case


def all_cases() -> list[Case]:
    return [*attention_cases.all_cases(), *video_cases.all_cases(), *delta_cases.all_cases()]
