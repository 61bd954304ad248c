"""What preloaded libraries need before a template forks, and in each cell after it."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import random
import sys
from typing import Any


def exercise_libraries() -> None:
    """Does common work once, so that what a library loads on first use is in every cell."""
    for module, exercise in [("pandas", _pandas), ("matplotlib.pyplot", _pyplot)]:
        if module in sys.modules:
            # A version that cannot do this is only slower on first use.
            with contextlib.suppress(Exception):
                exercise(sys.modules[module])


def _pandas(pandas: Any) -> None:
    for _ in range(3):
        frame = pandas.read_csv(io.StringIO("key,count,share\na,1,0.5\nb,2,0.25\na,3,0.25\n"))
        totals = pandas.DataFrame(frame.to_dict("list")).groupby("key")["count"].sum()
        print(frame.groupby("key").mean(), totals.sort_values(), totals.to_dict(), frame.to_csv(), file=io.StringIO())


def _pyplot(pyplot: Any) -> None:
    figure, axes = pyplot.subplots()
    axes.plot([1, 2])
    figure.savefig(io.BytesIO())
    pyplot.close(figure)


def random_generators() -> list[Any]:
    """Every generator that a preloaded module holds, since each would repeat in every cell."""
    kinds: tuple[type, ...] = (random.Random,)
    if "numpy.random" in sys.modules:
        numpy_random = sys.modules["numpy.random"]
        kinds += (numpy_random.RandomState, numpy_random.Generator)
    # `random` reseeds its own after a fork.
    own = vars(random)["_inst"]
    return [found for found in gc.get_objects() if issubclass(type(found), kinds) and found is not own]


def make_unique(generators: list[Any]) -> None:
    """Gives a new cell its own copy of whatever the template drew at random or by location."""
    for generator in generators:
        if hasattr(generator, "seed"):
            generator.seed()
        else:
            generator.bit_generator.state = type(generator.bit_generator)().state
    modules = sys.modules
    if "torch" in modules:
        modules["torch"].seed()
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)
        vars(modules["multiprocessing.process"])["ORIGINAL_DIR"] = os.getcwd()
    if "tempfile" in modules:
        vars(modules["tempfile"])["tempdir"] = None
