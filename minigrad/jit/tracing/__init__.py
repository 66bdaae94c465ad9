"""Tracing: running a call's Python, while its ops are noted for later.

pending      the ops that are noted, and the Values that wait for their data
trace        the interceptor that notes them
capture      the graph that the compiler is given
call_trace   a user's call: the tensors from outside, the pauses, and the pieces between them
numbers      turning a number that keeps changing into a tensor
errors       raising the error of an op at its own line
tapes        the call's part of the tape
ending       what is left when the call returns
"""
