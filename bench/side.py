"""One side of `bench.compare`: a process that answers one line of JSON for each line that it is sent."""

import gc
import json
import sys

from bench.cases import CASES
from bench.measure import seconds


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # whatever a case prints must not pass for a reply
    for line in sys.stdin:
        request = json.loads(line)
        try:
            if "case" in request:
                call, check = CASES[request["case"]](request["scale"])
                answer = call()  # compiles, or loads the JIT cache
                if request["check"]:
                    check(answer)
                gc.collect()
                reply = {}
            else:
                reply = {"seconds": seconds(call)[0]}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
