"""Starts a worker: ``python -m refshard_backends``, or this file by its path.

By path, it works in an interpreter that has nothing of ours installed. It then lends that
interpreter this one package, and not the directory around it, which may hold another NumPy.
"""

import importlib.util
import os
import sys


def _lend_package() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    spec = importlib.util.spec_from_file_location(
        "refshard_backends", os.path.join(here, "__init__.py"), submodule_search_locations=[here]
    )
    if spec is None or spec.loader is None:
        sys.exit(f"cannot load the worker from {here}")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


if __name__ == "__main__":
    if not __package__:
        _lend_package()
    from refshard_backends._serve.worker import serve

    serve()
