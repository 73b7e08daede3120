"""Answers like llama-server on loopback, and logs what it is given to the file in STAND_IN_LOG."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

FAULT = os.environ.get("STAND_IN_FAULT")
ARGUMENTS = " ".join(sys.argv[1:])
IS_IK = bool(os.environ.get("STAND_IN_IK"))
FASTEST = ("--spec-draft-n-max 7 ", "draft:n_max=7,", "--spec-type ngram-mod")


def record(**facts):
    with Path(os.environ["STAND_IN_LOG"]).open("a") as log:
        print(json.dumps({"pid": os.getpid(), **facts}), file=log)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"status": "ok"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        record(body=body)
        if FAULT == "crash":
            print("out of cheese", file=sys.stderr, flush=True)
            os._exit(3)
        if FAULT == "refuse":
            return self.answer(500, {"error": {"message": "no such slot"}})
        count = body["n_predict"]
        each = 5 if any(settings in ARGUMENTS for settings in FASTEST) else 10
        timings = {"prompt_ms": 250, "predicted_ms": each * (count - 1)}
        if "--spec-type" in ARGUMENTS:
            timings |= {"draft_n": 6, "draft_n_accepted": 3}
        if IS_IK:
            return self.answer(200, {"content": "a", "timings": timings | {"predicted_n": count}})
        return self.answer(200, {} if FAULT == "empty" else {"tokens": [100] * count, "timings": timings})

    def answer(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


if IS_IK:
    Path("llama.log").touch()
if ARGUMENTS == "--help":
    print("--run-time-repack" if IS_IK else "--poll")
    sys.exit()
if IS_IK and any(flag in ARGUMENTS for flag in ("--poll", "--no-webui", "--fit off", "--spec-draft-n-max")):
    sys.exit("unknown argument")
record(arguments=ARGUMENTS)
if FAULT == "start":
    sys.exit("loading\nunknown model architecture")
HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
