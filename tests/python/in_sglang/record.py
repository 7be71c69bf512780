"""Notes of what happened in SGLang's scheduler, which is another process than the test's."""

import functools
import os
import sys

FUNCTIONS = ("append_kv", "delta_rule", "paged_attention")


@functools.cache
def note(event):
    with open(os.environ["FOVEAL_TEST_NOTES"], "a") as notes:
        print(event, file=notes)


def watch_foveal():
    """Notes each function that is called, and each option that it gets."""
    import foveal

    def watched(name, function):
        def call(*arguments, **options):
            note(name)
            for option, value in options.items():
                if value is not None and value is not False:
                    note(f"{name} {option}")
            return function(*arguments, **options)

        return call

    for name in FUNCTIONS:
        setattr(foveal, name, watched(name, getattr(foveal, name)))


def watch_imports():
    class Finder:
        def find_spec(self, name, *_):
            if name == "foveal":
                note("import foveal")

    if "foveal" in sys.modules:
        note("import foveal")
    sys.meta_path.insert(0, Finder())
