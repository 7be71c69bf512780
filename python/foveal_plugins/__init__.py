"""The entry points that make foveal known to serving engines.

An engine loads them in every process of every user. They stand outside the package `foveal` so that
nothing of it is imported until someone chooses it.
"""
