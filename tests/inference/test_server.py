"""`fleetx serve` with OpenAI's own client."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
import torch

import fleetx
from fleetx.inference.server.app import MOST_BODY_BYTES, MOST_WAITING
from tests.chats import assistant, prepare_chats, user
from tests.helpers import run_command
from tests.inference.test_engine import LIMA, PERU, SMOLLM2
from tests.peers import their_logits
from tests.serving import serving

KEY = "secret"
LISTED = "--allowed-hosts", "*.Listed.test", "--allowed-origins", "https://Listed.test:443/"
LONG = {"prompt": "the", "max_tokens": 60000}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder, the same model in transformers, and in fleetx."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("served"))
        peer = prepare_chats(max_position_embeddings=65536)
    return (
        folder / "hf",
        peer,
        fleetx.load_model(folder / "hf", min_dec_len=65536, max_dec_len=65536),
    )


@pytest.fixture(scope="module")
def client(model):
    """Its sequences never end of their own accord."""
    keys = f"Model.pretrained={model[0]}", "Generation={batch_size: 4, min_dec_len: 65536}"
    with serving("-c", "gpt_eval", "-o", *keys, "--api-key", KEY, *LISTED, key=KEY) as client:
        yield client


def post(client, route, body, **options):
    content = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {KEY}"}
    return client.plain.post(
        f"{client.base_url}{route}", content=content, headers=headers, **options
    )


def wait_for_open_requests(client, count):
    for _ in range(3000):
        if (
            client.plain.get(str(client.base_url).replace("v1/", "health")).json()["requests"]
            == count
        ):
            return
        time.sleep(0.01)
    pytest.fail(f"the server never had {count} open requests")


def expected(model, prompt, tokens, **options):
    return model[2].generate([prompt], min_dec_len=tokens, max_dec_len=tokens, **options)


def test_smollm2_answers_as_in_transformers():
    with serving("-c", "smollm2_chat") as client:
        reply = client.chat.completions.create(model="any", messages=PERU, temperature=0)
        assert [model.id for model in client.models.list()] == [SMOLLM2]
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(30) == 0
        assert client.process.stderr.read() == ""
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (LIMA[1], "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, len(LIMA[0]))


def test_a_chat_is_the_same_streamed_whole_and_in_python(client, model):
    request = {
        "model": "m",
        "messages": [user("green")],
        "n": 2,
        "seed": 5,
        "max_completion_tokens": 30,
    }
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    texts = [x.text for x in expected(model, [user("green")], 30, seed=5, num_return_sequences=2)]
    assert [choice.message.content for choice in whole.choices] == texts
    assert texts[0] != texts[1]
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    cached = {"prompt_tokens_details"}  # only the second request finds its prompt in the cache
    assert streamed.usage.model_dump(exclude=cached) == whole.usage.model_dump(exclude=cached)
    assert whole.usage.completion_tokens == 60
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert (ours.message.role, ours.finish_reason) == ("assistant", "length")
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert theirs.logprobs.content == ours.logprobs.content
        spelt = b"".join(bytes(token.bytes) for token in ours.logprobs.content)
        assert spelt.decode(errors="replace") == ours.message.content


def test_logprobs_are_transformers(client, model):
    (ids,) = model[2].engine.tokenizer.encode(["the cat"])
    (greedy,) = expected(model, "the cat", 6, temperature=0)
    request = {"model": "m", "max_tokens": 6, "temperature": 0, "logprobs": 1}
    reply = client.completions.create(prompt=["the cat", ids.tolist()], **request)
    logits = their_logits(model[1], [*ids, *greedy.token_ids[:-1]])[len(ids) - 1 :].log_softmax(1)
    own = logits[torch.arange(6), greedy.token_ids].tolist()
    for choice in reply.choices:
        assert choice.text == greedy.text
        assert choice.logprobs.token_logprobs == pytest.approx(own, abs=1e-4)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs]
        assert best == pytest.approx(logits.max(1).values.tolist(), abs=1e-4)
    assert reply.usage.prompt_tokens == 2 * len(ids)


def test_a_stop_ends_the_text_and_never_shows_in_a_stream(client, model):
    (free,) = expected(model, "the", 200, seed=1)
    stop = next(x for at in range(20, 150) if (x := free.text[at : at + 3]).isascii())
    request = {"model": "m", "prompt": "the", "seed": 1, "max_tokens": 200, "stop": stop}
    (choice,) = client.completions.create(**request).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert choice.text == "".join(x.text for x in chunks) == free.text[: free.text.index(stop)]
    assert choice.finish_reason == chunks[-1].finish_reason == "stop"


def test_logprobs_list_the_tokens_of_the_text_with_the_sampled_one_among_the_top(client, model):
    request = {"model": "m", "prompt": "the", "seed": 1, "max_tokens": 200, "logprobs": 1}
    (free,) = client.completions.create(**request).choices
    given = free.logprobs
    rows = list(zip(given.tokens, given.token_logprobs, given.top_logprobs, strict=True))
    assert all(top[token] == value for token, value, top in rows)
    assert {len(top) for *_, top in rows} == {1, 2}
    assert all(
        free.text.startswith(token, start)
        for token, start in zip(given.tokens, given.text_offset, strict=True)
        if "\\x" not in token
    )
    pairs = ("".join(given.tokens[at : at + 2]) for at in range(20, 199))
    at, request["stop"] = next(
        (at, x) for at, x in enumerate(pairs, 20) if free.text.find(x) == given.text_offset[at]
    )
    (whole,) = client.completions.create(**request).choices
    chunks = [x.choices[0].logprobs for x in client.completions.create(**request, stream=True)]
    assert whole.logprobs.tokens == [x for own in chunks for x in own.tokens] == given.tokens[:at]


@pytest.mark.parametrize("new", [0, 2])
def test_an_echo_has_transformers_logprobs_of_the_prompt(client, model, new):
    (ids,) = model[2].engine.tokenizer.encode([text := "the é cat"])
    logits = their_logits(model[1], ids[:-1].tolist()).log_softmax(1)
    request = {"model": "m", "prompt": [text, ids.tolist()], "n": 2, "echo": True, "logprobs": 1}
    request |= {"max_tokens": new, "temperature": 0}
    reply = client.completions.create(**request)
    chunks = [x.choices[0] for x in client.completions.create(**request, stream=True)]
    assert (len(reply.choices), reply.usage.completion_tokens) == (4, 4 * new)
    for choice in reply.choices:
        listed, parts = choice.logprobs, [x for x in chunks if x.index == choice.index]
        assert choice.text == text + (
            expected(model, text, new, temperature=0)[0].text if new else ""
        )
        assert (len(listed.tokens), choice.finish_reason) == (len(ids) + new, "length")
        assert listed.token_logprobs[0] is listed.top_logprobs[0] is None
        own = logits[torch.arange(len(ids) - 1), ids[1:].tolist()].tolist()
        assert listed.token_logprobs[1 : len(ids)] == pytest.approx(own, abs=1e-4)
        best = [max(top.values()) for top in listed.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(logits.max(1).values.tolist(), abs=1e-4)
        pairs = zip(listed.tokens, listed.text_offset, strict=True)
        assert all(choice.text.startswith(x, start) for x, start in pairs if "\\x" not in x)
        assert "".join(x.text for x in parts) == choice.text
        assert [x for part in parts for x in part.logprobs.tokens] == listed.tokens


@pytest.mark.parametrize(
    "option",
    [
        {"presence_penalty": -2},
        {"frequency_penalty": -1},
        {"min_p": 0.9},
        {"logit_bias": {"70": 9}},
    ],
    ids=str,
)
def test_penalties_and_cuts_act_as_in_python(client, model, option):
    request = {"model": "m", "prompt": "the", "max_tokens": 60, "seed": 1}
    (choice,) = client.completions.create(**request, extra_body=option | {"top_k": -1}).choices
    assert choice.text == expected(model, "the", 60, seed=1, **option)[0].text
    assert choice.text != expected(model, "the", 60, seed=1)[0].text


def test_a_final_answer_is_continued_unless_the_request_says_otherwise(client, model):
    messages, opened = [user("green"), assistant("on the")], "<|im_start|>assistant\n"
    prompt = f"<|im_start|>user\ngreen<|im_end|>\n{opened}on the"
    for more, rest in (({}, ""), ({"continue_final_message": False}, f"<|im_end|>\n{opened}")):
        reply = client.chat.completions.create(
            model="m", messages=messages, max_tokens=5, temperature=0, extra_body=more
        )
        (ids,) = model[2].engine.tokenizer.encode([prompt + rest])
        assert reply.usage.prompt_tokens == len(ids)
        assert (
            reply.choices[0].message.content
            == expected(model, prompt + rest, 5, temperature=0)[0].text
        )


def test_usage_counts_the_tokens_that_an_earlier_request_left_in_the_cache(client):
    request = {"model": "m", "prompt": [*range(100, 200)], "max_tokens": 1}
    first, second = (client.completions.create(**request).usage for _ in "ab")
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 50 < second.prompt_tokens_details.cached_tokens < 100


def test_a_top_p_of_zero_leaves_the_likeliest_token(client, model):
    reply = client.completions.create(model="m", prompt="the", max_tokens=9, top_p=0)
    assert reply.choices[0].text == expected(model, "the", 9, temperature=0)[0].text


def test_an_answer_does_not_depend_on_who_else_is_served(client):
    def ask(number):
        request = {
            "prompt": "the cat sat " * (number % 7 + 1),
            "max_tokens": 5 + number,
            "seed": number,
        }
        (choice,) = client.completions.create(model="m", logprobs=0, **request).choices
        return choice.text, choice.logprobs.token_logprobs

    alone = list(map(ask, range(24)))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(24))) == alone
    unseeded = {
        client.completions.create(model="m", prompt="a", max_tokens=20).choices[0].text
        for _ in "ab"
    }
    assert len(unseeded) == 2


def test_the_queue_has_a_limit_and_clients_that_leave_free_their_places(client):
    with ExitStack() as stack:
        for number in range(4 + MOST_WAITING):
            body = json.dumps(LONG | {"stream": number % 2 == 0})
            head = f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
            line = stack.enter_context(
                socket.create_connection(("127.0.0.1", client.base_url.port))
            )
            line.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for_open_requests(client, 4 + MOST_WAITING)
        with pytest.raises(openai.RateLimitError, match="64 requests are waiting"):
            client.completions.create(model="m", prompt="a", max_tokens=1)
    wait_for_open_requests(client, 0)
    assert client.completions.create(model="m", prompt="a", max_tokens=1, timeout=20).choices


CHAT = {"messages": [user("a")], "max_tokens": 1}
TOOL = {"type": "function", "function": {"name": "tide"}}


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("completions", b"{", 400, "Invalid JSON"),
        ("completions", b"[" * 100000, 400, "Invalid JSON"),
        ("completions", b"[]", 400, "the body"),
        ("completions", {}, 400, "prompt: Field required"),
        ("completions", {"prompt": []}, 400, "prompt"),
        ("completions", {"prompt": "\ud800"}, 400, "Invalid JSON"),
        ("completions", {"prompt": [99999]}, 400, "outside the"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, 400, "128 prompts x n"),
        ("completions", {"prompt": "a", "max_tokens": 70000}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "\x01" * 70000}, 400, "context_length_exceeded"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ("completions", {"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        ("completions", b" " * (MOST_BODY_BYTES + 1), 413, "may have 2,097,152 bytes"),
        ("completions", iter([b" " * MOST_BODY_BYTES, b"{}"]), 413, "may have"),
        ("completions", {"prompt": "a", "logit_bias": {"99999": 1}}, 400, "names the token"),
        ("completions", {"prompt": "a", "logit_bias": {"a": 1}}, 400, "logit_bias"),
        ("chat/completions", CHAT | {"tools": [TOOL]}, 400, "ignores tools"),
        ("chat/completions", CHAT | {"functions": [{}]}, 400, "unsupported_parameter"),
        ("chat/completions", CHAT | {"reasoning_effort": "low"}, 400, "no setting"),
        ("chat/completions", CHAT | {"continue_final_message": True}, 400, "only a final"),
        ("chat/completions", CHAT | {"top_logprobs": 2}, 400, "needs logprobs"),
        ("chat/completions", {"messages": [{"role": "bot", "content": ""}]}, 400, "the role 'bot'"),
        ("chat/completions", {"messages": [user([{"type": "image_url"}])]}, 400, "not text"),
        ("embeddings", {}, 404, "Not Found"),
        ("models", {}, 405, "Not Allowed"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str | dict | bytes | int) else "chunks",
)
def test_a_bad_request_gets_openais_error(client, route, body, status, words):
    response = post(client, route, body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in response.text


def test_values_that_ask_for_nothing_are_taken(client):
    idle = {
        "presence_penalty": 0,
        "frequency_penalty": 0.0,
        "tools": None,
        "logit_bias": {},
        "user": "x",
        "metadata": {"a": "b"},
        "store": True,
        "prompt_cache_key": "k",
        "safety_identifier": "s",
        "service_tier": "flex",
    }
    assert post(client, "chat/completions", CHAT | idle).status_code == 200


def test_only_the_health_check_needs_no_key(client):
    wait_for_open_requests(client, 0)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    assert client.plain.post(f"{client.base_url}completions", json=LONG).status_code == 401


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "other.test", 403),
        ("Host", "localhost.other.test", 403),
        ("Host", "localhost:1", 200),
        ("Host", "[::1]:1", 200),
        ("Host", "llm.listed.test", 200),
        ("Origin", "http://other.test", 403),
        ("Origin", "http://localhost.other.test", 403),
        ("Origin", "null", 403),
        ("Origin", "http://localhost:3000", 200),
        ("Origin", "https://listed.test", 200),
    ],
)
def test_foreign_hosts_and_origins_are_refused_unless_listed(client, header, value, status):
    headers, url = {header: value, "Authorization": f"Bearer {KEY}"}, client.base_url
    response = client.plain.post(f"{url}chat/completions", json=CHAT, headers=headers)
    assert response.status_code == client.plain.get(f"{url}models", headers=headers).status_code
    assert response.status_code == status
    assert status == 200 or "--allowed-" in response.json()["error"]["message"]
    if header == "Origin":
        asking = {"Origin": value, "Access-Control-Request-Method": "POST"}
        asking |= {"Access-Control-Request-Headers": "authorization"}
        for own in (response, client.plain.options(f"{url}completions", headers=asking)):
            assert (own.headers.get("access-control-allow-origin") == value) == (status == 200)


def test_a_taken_port_is_named_before_the_model_loads(client):
    done = run_command("serve", "-c", "gpt_generate", "--port", client.base_url.port)
    assert (done.returncode, "cannot listen on 127.0.0.1" in done.stderr) == (2, True)
