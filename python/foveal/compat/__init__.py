"""Drop-ins: modules with other libraries' signatures, so that only an import line changes."""
