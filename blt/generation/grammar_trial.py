"""The program that tries a grammar, since a hostile one can hang llguidance or overflow its stack.

It imports nothing of ours. The grammar comes on standard input, and what is wrong with it goes to standard output.
"""

import random
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STEPS = 64
_STACK_BYTES = 2**20  # Less than the threads have that will follow the grammar.


def _try(grammar: str) -> None:
    matcher, rng = LLMatcher(LLTokenizer("byte", slices=[]), grammar, log_level=0), random.Random(0)
    for _ in range(_STEPS):
        if allowed := [byte for byte, value in enumerate(matcher.compute_logit_bias()[:256]) if value]:
            matcher.consume_token(rng.choice(allowed))
    sys.stdout.buffer.write(matcher.get_error().encode())


if __name__ == "__main__":
    if sys.platform != "win32":
        # With no handler, the signal ends this process even within one long call.
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try, args=[sys.stdin.buffer.read().decode()]).start()
