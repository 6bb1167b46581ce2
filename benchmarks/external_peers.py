"""Time a peer that has no build for Python 3.15, under the interpreter in $PEER_PYTHON."""

import inspect
import os
import pickle
import subprocess
import sys
import timeit


def time_external(prepare, *args, repeat=3):
    """Return the shortest time and the result of `prepare(*args)()`, or two Nones without a peer.

    `prepare` is a module-level function that does its own imports, since only its source is sent.
    """
    if not (interpreter := os.getenv("PEER_PYTHON")):
        return None, None
    request = pickle.dumps((inspect.getsource(prepare), prepare.__name__, args, repeat), protocol=5)
    return pickle.loads(subprocess.check_output([interpreter, "-P", __file__], input=request))


def prepare_glum(x, y, options):
    import glum

    return lambda: glum.GeneralizedLinearRegressor(**options).fit(x, y).coef_


if __name__ == "__main__":
    source, name, args, repeat = pickle.load(sys.stdin.buffer)
    # A peer may print its progress.
    output, sys.stdout = sys.stdout.buffer, sys.stderr
    exec(source, namespace := {})
    run, results = namespace[name](*args), []
    seconds = min(timeit.repeat(lambda: results.append(run()), number=1, repeat=repeat))
    pickle.dump((seconds, results[-1]), output)
