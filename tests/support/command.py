"""The command as a real process."""

import json
import os
import subprocess
import sys

TOKENMILL = [sys.executable, "-m", "tokenmill"]


def run(*arguments, command=TOKENMILL, status=0, env=None, **options):
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    assert done.returncode == status, done.stderr
    return done


def summary_of(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def write_jsonl(path, documents):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path
