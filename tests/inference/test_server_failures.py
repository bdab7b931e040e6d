"""A server that is overloaded, meets a fault or is stopped. It runs here, on loopback."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

import fleetx
from fleetx.cli import main
from fleetx.inference.completions import EncodedPrompt
from fleetx.inference.server import app, running
from fleetx.inference.server.access import Access
from fleetx.inference.server.worker import Worker
from tests.chats import user
from tests.inference.test_engine import load, poisoned_model
from tests.peers import random_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client calls completions that

# Greedy, since a draw may hit the poisoned token.
ENDLESS = {"model": "m", "prompt": "the", "max_tokens": 200_000, "temperature": 0}
SHORT = {"model": "m", "prompt": "the cat", "max_tokens": 5, "temperature": 0}
LOCAL = Access("127.0.0.1", "127.0.0.1", None)


@contextmanager
def served(model, access=LOCAL):
    worker, stop = Worker(model.engine, model.config.generation.batch_size), threading.Event()
    server = running.Server(app.Service(model, worker, access))
    with running.open_port(*running.resolve("127.0.0.1", 0)) as port, ThreadPoolExecutor() as pool:
        root = f"http://127.0.0.1:{port.getsockname()[1]}"
        web, decoding = pool.submit(server.run, [port]), pool.submit(worker.run, stop)
        plain = httpx.Client(base_url=root, trust_env=False, timeout=60)
        client = openai.OpenAI(base_url=f"{root}/v1", api_key="none", max_retries=0, timeout=60)
        client.plain, client.server, client.web = plain, server, web
        try:
            with plain, client:
                yield client
        finally:
            server.should_exit = True
            stop.set()
    web.result(), decoding.result()


@pytest.fixture
def model():
    poisoned_model(max_position_embeddings=1 << 18)
    return load(min_dec_len=1 << 18, batch_size=2)


def wait_for_requests(client, count):
    for _ in range(3000):
        if client.plain.get("/health").json()["requests"] == count:
            return
        time.sleep(0.01)
    pytest.fail(f"the server never had {count} open requests")


def test_a_nan_fails_only_its_own_request(model, logged):
    with served(model) as client:
        alone = client.completions.create(**SHORT | {"max_tokens": 300}).choices[0].text
        with client.completions.create(**SHORT | {"max_tokens": 200_000}, stream=True) as stream:
            text = next(stream).choices[0].text
            with pytest.raises(openai.InternalServerError, match="logits are not finite"):
                client.completions.create(**SHORT | {"prompt": "the cat ~"})
            assert client.completions.create(**SHORT | {"max_tokens": 300}).choices[0].text == alone
            text += "".join(next(stream).choices[0].text for _ in range(400))
        assert text.startswith(alone.rstrip("\ufffd"))
        assert client.plain.get("/health").json()["status"] == "ok"
    assert logged.text.count("a request failed") == 1


def test_a_failed_step_spares_those_that_wait_and_health_tells_if_it_lasts(model, monkeypatch):
    def fail(*_, **__):
        raise MemoryError("no room")

    decoder = model.engine.decoder
    with served(model) as client, ThreadPoolExecutor() as pool:
        expected = client.completions.create(**SHORT | {"max_tokens": 1}).choices
        streams = [client.completions.create(**ENDLESS, stream=True) for _ in range(2)]
        wait_for_requests(client, 2)
        waiting = pool.submit(client.completions.create, **SHORT | {"max_tokens": 1})
        wait_for_requests(client, 3)
        for stream in streams:
            next(stream)
        with monkeypatch.context() as patch:
            patch.setattr(decoder, "advance", fail)
            for stream in streams:
                with pytest.raises(openai.APIError, match="no room"):
                    list(stream)
            assert waiting.result().choices == expected
            assert client.plain.get("/health").status_code == 200
            patch.setattr(decoder, "start", fail)
            with pytest.raises(openai.InternalServerError, match="no room"):
                client.completions.create(**SHORT)
            health = client.plain.get("/health")
            assert (health.status_code, health.json()["status"]) == (503, "error")
        client.completions.create(**SHORT)
        assert client.plain.get("/health").status_code == 200


def test_a_request_waits_until_the_cache_has_room_for_what_it_reserves(monkeypatch):
    monkeypatch.setattr("fleetx.inference.search._FIRST_RESERVE", 200_000)
    random_model(max_position_embeddings=1 << 18)
    model = load(min_dec_len=1 << 18)
    spec, rows, advance = model.engine.model.spec, [], model.engine.decoder.advance
    token_bytes = 4 * 2 * spec.num_layers * spec.key_value_heads * spec.head_size
    monkeypatch.setattr(model.engine, "spare_bytes", lambda: 3 * 200_100 * token_bytes)
    monkeypatch.setattr(
        model.engine.decoder, "advance", lambda *x: rows.append(len(x[0])) or advance(*x)
    )
    with served(model) as client, ThreadPoolExecutor() as pool:
        with client.completions.create(**ENDLESS, stream=True) as stream:
            next(stream)
            client.completions.create(**SHORT | {"max_tokens": 90})  # 3 + 200,000 + 7 + 90
            assert rows.count(2) == 89
            waiting = pool.submit(client.completions.create, **SHORT | {"max_tokens": 91})
            wait_for_requests(client, 2)
            for _ in range(len(rows) + 300):
                next(stream)
            assert (rows.count(2), waiting.done()) == (89, False)
        assert waiting.result().usage.completion_tokens == 91
        with client.completions.create(**ENDLESS, n=2, stream=True) as too_large:
            assert next(too_large).choices  # it runs alone


def test_a_model_that_cannot_answer_is_not_served():
    peer = random_model()
    peer.model.norm.weight.data[:] = 3e38  # finite, but the logits are not
    peer.save_pretrained("hf")
    with pytest.raises(fleetx.InputError, match=r"cannot be served: .* not finite"):
        running.serve(load(), None, LOCAL)


def test_long_prompts_are_refused_one_at_a_time_and_never_tokenized_whole(model, monkeypatch):
    tokenizer, lengths, threads = model.engine.tokenizer, [], set()
    encode = tokenizer.encode

    def watched(texts):
        lengths.append(sum(map(len, texts)))
        threads.add(threading.get_ident())
        return encode(texts)

    monkeypatch.setattr(tokenizer, "encode", watched)
    text = "a b " * 520_000
    bodies = {"completions": {"prompt": text}, "chat/completions": {"messages": [user(text)]}}
    with served(model) as client, ThreadPoolExecutor(6) as pool:
        posts = [pool.submit(client.plain.post, f"/v1/{x}", json=bodies[x]) for x in [*bodies] * 3]
        assert {x.result().json()["error"]["code"] for x in posts} == {"context_length_exceeded"}
    assert (len(threads), max(lengths)) == (1, 1 << 16)
    assert sum(lengths) < 6 * 1.3 * model.engine.positions


def test_a_long_prompt_that_just_fits_gets_the_ids_of_the_whole(model):
    text = "é" * 100_000
    assert EncodedPrompt.of(text, model.engine.template, "it", 200_001).ids == [*text.encode()]
    with pytest.raises(fleetx.InputError, match="it has 200,000 tokens"):
        EncodedPrompt.of(text, model.engine.template, "it", 200_000)


@contextmanager
def half_sent(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port), 60) as line:
        head = b"Host: localhost\r\nContent-Length: 99"
        line.sendall(b"POST /v1/completions HTTP/1.1\r\n" + head + b"\r\n\r\n{")
        yield line


def test_a_body_that_never_comes_gives_up_its_place(model, monkeypatch):
    monkeypatch.setattr(app, "MOST_BODY_SECONDS", 0.05)
    with served(model) as client, half_sent(client) as line:
        assert line.recv(99).startswith(b"HTTP/1.1 408")
        wait_for_requests(client, 0)


def test_a_stop_gives_each_request_openais_error_and_the_log_one_line(
    model, monkeypatch, logged, capfd
):
    monkeypatch.setattr(running, "GRACE_SECONDS", 0.05)
    with served(model) as client, ThreadPoolExecutor() as pool, ExitStack() as stack:
        stream = pool.submit(lambda: list(client.completions.create(**ENDLESS, stream=True)))
        wholes = [pool.submit(client.completions.create, **ENDLESS) for _ in range(2)]
        line = stack.enter_context(half_sent(client))
        wait_for_requests(client, 4)
        logged.clear(), capfd.readouterr()
        client.server.should_exit = True
        client.web.result(60)
        assert line.recv(99).startswith(b"HTTP/1.1 503")
        for request in (stream, *wholes):
            error = request.exception()
            assert (error.type, "shutting down" in error.message) == ("server_error", True)
        assert [whole.exception().status_code for whole in wholes] == [503, 503]
    assert logged.messages == ["the server stops, and breaks off 4 requests"]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "key", "expected"),
    [
        ([], "", None),
        (["--api-key", ""], "", None),
        ([], "secret\n", ("secret", True)),
        (["--api-key", "k", "--allowed-hosts", "a.test"], "", ("k", False)),
        (["--no-api-key"], "secret", (None, False)),
    ],
)
def test_beyond_loopback_it_needs_a_key_or_the_word_that_none_is_wanted(
    words, key, expected, monkeypatch, capsys
):
    """Nothing listens here. `expected` has the key, and whether any host is allowed."""
    ports, accesses = [], []
    monkeypatch.setenv("FLEETX_API_KEY", key)
    monkeypatch.setattr(running, "open_port", lambda *port: ports.append(port) or ExitStack())
    monkeypatch.setattr(running, "serve", lambda *given: accesses.append(given[2]))
    monkeypatch.setattr("fleetx.api.load_model", lambda _: None)
    status = main(["serve", "-c", "gpt_generate", "--host", "0.0.0.0", *words])
    if expected:
        assert [(x.key, "*" in x.hosts) for x in accesses] == [expected]
    else:
        assert (status, ports, "--no-api-key" in capsys.readouterr().err) == (2, [], True)
