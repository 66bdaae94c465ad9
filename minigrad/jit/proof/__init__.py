"""The proof that a call's Python may be skipped: it would read the same values, and so do the same again.

For `lambda x: x * config.scale`, the proof is a list of *guards*: the function has the same code, the global `config`
is the same object, and its `scale` is still 2. The proof works by allowing, not by forbidding. Whatever it does not
understand, such as a clock, makes it *refuse*, and the call re-runs. So a gap in it costs time, never a right answer.

    allowed    which code is trusted, and which functions and classes written in C may be used
    bytecode   which names each line of a function looks up
    guards     one remembered piece of Python state
    reach      what a call can get at, given the names that it has used so far
    objects    which guards each kind of object needs
    floats     which floats need no guard, because they only go into ops
    plug_ins   whether the user's ops and kernels have state
    watch      follows a call line by line, and drives all of the above
    checking   checks a thousand guards in microseconds, with the help of `cpython`
"""
