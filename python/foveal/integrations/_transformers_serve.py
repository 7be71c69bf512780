"""transformers' command line, whose server takes only a closed list of attention implementations.

The server loads a model in another process. Unpickling `Loader` there imports this module.
"""

from transformers.cli.serving import model_manager

from foveal.integrations.transformers import NAME

_CLASS = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"  # before 5.25


class Loader(getattr(model_manager, _CLASS)):  # type: ignore[misc]
    attn_implementation: str | None

    @staticmethod
    def _resolve_attn_implementation(given: str | None, *_: object) -> None:
        if given not in (None, NAME):
            raise ValueError(f"--attn-implementation must be {NAME} or absent, got {given!r}")

    def _validate_args(self) -> None:
        super()._validate_args()
        self.attn_implementation = NAME


def main(arguments: list[str]) -> None:
    from transformers.cli.transformers import app

    setattr(model_manager, _CLASS, Loader)
    app(arguments, prog_name="python -m foveal transformers")
