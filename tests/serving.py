"""A real `fleetx serve` on loopback."""

import re
import subprocess
from contextlib import contextmanager

import httpx
import openai

from tests.helpers import command, environment


@contextmanager
def serving(*arguments, key="none"):
    """Yields OpenAI's own client, with the server's `process` and its first lines as `log`."""
    words = command("serve", *arguments, "--port", "0")
    with subprocess.Popen(words, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"at http://\S+:(\d+)/v1", log)):
                log += (line := process.stderr.readline())
                assert line, log
            address, plain = f"http://127.0.0.1:{found[1]}/v1", httpx.Client(trust_env=False)
            client = openai.OpenAI(base_url=address, api_key=key, max_retries=0, timeout=120)
            client.process, client.log, client.plain = process, log, plain
            with client, plain:
                yield client
        finally:
            process.kill()
